"""A gather whose gradient is a deterministic segment-sum."""

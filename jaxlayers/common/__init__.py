"""The helpers that the primitives of `reindex/`, `sparse/` and `host/` share."""

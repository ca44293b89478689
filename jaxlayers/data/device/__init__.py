"""Puts batches on devices ahead of time."""

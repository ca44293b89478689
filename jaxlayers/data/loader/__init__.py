"""Reads a source in an order, and makes batches ahead of time."""

"""Streams that regroup rows: `batch`, `rebatch`, `pack` and `RebatchingQueue`."""

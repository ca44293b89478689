"""Differentiates a loss so that each table gets a `RowGrad`."""

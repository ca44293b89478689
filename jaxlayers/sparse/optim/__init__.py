"""Optimizers that read and write only the rows that a step touched."""

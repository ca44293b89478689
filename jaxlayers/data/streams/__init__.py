"""Stages that regroup the rows of batches."""

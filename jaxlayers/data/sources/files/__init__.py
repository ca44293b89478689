"""Parquet and ROOT files as sources."""

"""Differences between the supported JAX versions."""

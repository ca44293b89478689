"""Reaches a Python function from a compiled program, on any device and mesh."""

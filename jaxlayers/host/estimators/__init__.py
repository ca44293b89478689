"""Estimates the gradient of a black box from its values."""

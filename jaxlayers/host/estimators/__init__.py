"""Estimates a function's gradient from its values alone, by calling it on perturbed inputs."""

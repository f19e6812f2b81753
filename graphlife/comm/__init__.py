"""Collectives that are safe to capture: the communicators, their channels and their kernels."""

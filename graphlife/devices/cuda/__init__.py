"""Capture, repair and shared memory on NVIDIA GPUs."""

"""Turns the logs of all ranks into a diagnosis, without importing torch."""

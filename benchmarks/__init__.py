"""Measurements against the speed targets. Run them with ``python -m benchmarks.run``."""

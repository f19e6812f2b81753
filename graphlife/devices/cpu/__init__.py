"""The same lifecycle across real processes, without a GPU."""

"""Real inference engines on a tiny model, for the adapters' tests and benchmarks."""

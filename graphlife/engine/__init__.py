"""What the engine adapters share, and is private to them. Start at `adapter` and `rank`."""

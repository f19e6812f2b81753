"""Watches graphs while they serve: the flight recorder, stalls, device faults and metrics."""

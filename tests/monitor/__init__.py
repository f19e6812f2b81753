"""Tests of ``graphlife.monitor``: the flight recorder, stalls, faults and metrics."""

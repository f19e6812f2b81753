"""Tests of ``graphlife.core``: captures, votes, release and the event log."""

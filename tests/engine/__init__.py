"""Tests of ``graphlife.engine``, which need no real engine."""

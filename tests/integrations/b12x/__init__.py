"""Tests of ``graphlife_b12x``: ``make test-b12x``."""

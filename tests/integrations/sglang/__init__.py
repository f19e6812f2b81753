"""Tests of ``graphlife_sglang``: ``make test-sglang``."""

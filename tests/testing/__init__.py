"""Tests of ``graphlife.testing``."""

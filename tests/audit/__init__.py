"""Tests of ``graphlife.audit``: the pointers that a graph holds."""

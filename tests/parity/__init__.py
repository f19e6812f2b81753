"""Tests of ``graphlife.parity``: a graph's replay against its eager step."""

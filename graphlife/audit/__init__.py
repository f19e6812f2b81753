"""Finds which memory a graph points at, keeps it alive, and tells when it has gone."""

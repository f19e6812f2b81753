"""Compares the replay of a graph with its eager step, and retires a graph that differs."""

"""Refuses replays while a memory saver has paused a graph's memory, and restores it afterwards."""

"""Keeps graphs from replaying while their memory is paused, and right once it is back."""

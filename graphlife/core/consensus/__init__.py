"""Decides by a vote in the process group's store, which cannot pair with a stuck collective."""

"""Tests of ``graphlife.cli``. Most commands are tested with the feature that they expose."""

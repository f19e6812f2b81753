"""Tests of ``graphlife.devices``. Most other tests run on both devices too."""

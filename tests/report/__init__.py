"""Tests of ``graphlife.report``, on the logs of real boots."""

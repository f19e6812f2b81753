"""Tests of ``graphlife.sleep``: suspending sessions and pausing their memory."""

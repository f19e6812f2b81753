"""Tests of ``graphlife.comm``: communicators, kernels, transports and calibration."""

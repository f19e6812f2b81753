"""Communicators and their kernels. Private."""

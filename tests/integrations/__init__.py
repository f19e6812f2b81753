"""Tests of the adapters. A test is skipped if it needs an engine that is not installed."""

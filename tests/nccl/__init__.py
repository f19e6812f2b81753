"""Tests of ``graphlife.nccl``: the registration policy, process groups and their teardown."""

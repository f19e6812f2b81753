"""Tests of ``graphlife_vllm``: ``make test-vllm``."""

"""Test a runner's graph lifecycle with real processes, on GPUs or without one."""

from graphlife.core.faults import STEPS
from graphlife.testing.faults import InjectedFault, inject
from graphlife.testing.leaks import assert_no_leaks, usage
from graphlife.testing.ranks import Rank, RanksFailed, run_ranks

__all__ = [
    "STEPS",
    "InjectedFault",
    "Rank",
    "RanksFailed",
    "assert_no_leaks",
    "inject",
    "run_ranks",
    "usage",
]

"""Draws faults, and tries several at once, since a trial mostly waits."""

import collections
import concurrent.futures
import itertools
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from campaign import verdict
from campaign.trial import Fault, attempt
from graphlife.testing import RanksFailed


class Result(NamedTuple):
    """The folder is kept only if there are violations."""

    fault: Fault
    folder: Path
    violations: list[str]
    is_in_doubt: bool = False
    longest_wait: float = 0


def sample(faults, count, seed):
    """Taken from each step in turn, so that a small share still has them all."""
    by_step = collections.defaultdict(list)
    for fault in random.Random(seed).sample(faults, len(faults)):
        by_step[fault.step].append(fault)
    return [*filter(None, itertools.chain(*itertools.zip_longest(*by_step.values())))][:count]


def conduct(faults, device, jobs):
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        yield from pool.map(lambda fault: _judge(fault, device), faults)


def _judge(fault, device):
    folder = Path(tempfile.mkdtemp(prefix="graphlife-campaign-"))
    try:
        logs = attempt(fault, device, folder)
    except RanksFailed as error:
        return Result(fault, folder, [str(error)])
    if not (violations := verdict.violations(fault, device, logs)):
        shutil.rmtree(folder)
    doubters, longest = verdict.in_doubt(logs), verdict.longest_wait(fault, logs)
    return Result(fault, folder, violations, bool(doubters), longest)

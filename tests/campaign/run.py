"""Draws faults, and tries several at once, since a trial mostly waits."""

import collections
import concurrent.futures
import itertools
import random
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from graphlife.testing import RanksFailed
from tests.campaign import verdict
from tests.campaign.trial import KINDS, Fault, attempt


class Result(NamedTuple):
    """The folder is kept only if there are violations."""

    fault: Fault
    folder: Path
    violations: list[str]
    is_in_doubt: bool = False
    longest_wait: float = 0
    is_misnamed: bool = False


def sample(faults, count, seed):
    """Taken from each step in turn, so that a small share still has them all."""
    by_step = collections.defaultdict(list)
    for fault in random.Random(seed).sample(faults, len(faults)):
        by_step[fault.step].append(fault)
    return [*filter(None, itertools.chain(*itertools.zip_longest(*by_step.values())))][:count]


def conduct(faults, device, jobs):
    """Prints each violation as it is found, and at the end a line for each kind of fault."""
    with concurrent.futures.ThreadPoolExecutor(jobs) as pool:
        results = []
        for result in pool.map(lambda fault: _judge(fault, device), faults):
            results.append(result)
            for violation in result.violations:
                print(f"{result.fault}: {violation} (logs: {result.folder})", flush=True)
    for kind in KINDS:
        if some := [result for result in results if result.fault.kind == kind]:
            print(
                f"{kind}: {len(some)} faults, {sum(bool(r.violations) for r in some)} failed, "
                f"{sum(r.is_in_doubt for r in some)} left a rank in doubt, "
                f"{sum(r.is_misnamed for r in some)} named the wrong rank, "
                f"longest wait {max(r.longest_wait for r in some):.2f} s"
            )
    return results


def _judge(fault, device):
    folder = Path(tempfile.mkdtemp(prefix="graphlife-campaign-"))
    try:
        logs = attempt(fault, device, folder)
    except RanksFailed as error:
        return Result(fault, folder, [str(error)])
    if not (violations := verdict.violations(fault, device, logs)):
        shutil.rmtree(folder)
    doubters, longest = verdict.in_doubt(logs), verdict.longest_wait(fault, logs)
    is_misnamed = bool(verdict.misnamings(fault, logs))
    return Result(fault, folder, violations, bool(doubters), longest, is_misnamed)

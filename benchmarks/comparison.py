"""Times collectives inside graphs, each at its best variant, with every result checked."""

import contextlib
import functools
import itertools
import statistics
import tempfile

import torch
import torch.distributed as dist

import graphlife
from benchmarks.timing import paired
from graphlife.comm import calibration
from graphlife.comm.schedules import always
from graphlife.testing import run_ranks
from tests.support.mps import shared_gpu

WORLDS = (2, 4, 8)
CALLS = 50
REPLAYS = 6
ROUNDS = 7
FINALISTS = 2


def on_ranks(job, world_size):
    """What ``job`` returns, and a remark on the link between its ranks."""
    with shared_gpu(world_size) as mps, tempfile.TemporaryDirectory() as empty:
        env = {**mps, "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
        env["GRAPHLIFE_CALIBRATION"] = f"{empty}/calibration.json"
        result = run_ranks(job, world_size, device="cuda", env=env, timeout=600)[0]
    return result, f"{world_size} ranks, {'sharing a GPU' if mps else 'a GPU each'}"


def every_rank(me, *shape, dtype=torch.bfloat16):
    """Random inputs of all ranks, stacked."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(me.world_size, *shape, generator=generator).to(me.device, dtype)


def verdict(title, ratios, target=None, floor=0.0):
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    figure = f"{title}: {mean:.2f} times as fast in geometric mean, {worst:.2f} at worst"
    if target is None:
        return figure, None
    goal = f"at least {target}" + (f", and none under {floor}" if floor else "")
    return f"{figure} (target: {goal})", mean >= target and worst >= floor


class Comparison(contextlib.ExitStack):
    """Holds the communicators and the graphs of one rank's measurements."""

    def __init__(self, me):
        super().__init__()
        self._session = graphlife.CaptureSession(
            "comparison", group=me.group, audit="off", disposable=True
        )
        self._labels = map(str, itertools.count())
        self._pool = torch.cuda.graph_pool_handle()

    def __enter__(self):
        self._communicators = self.enter_context(contextlib.ExitStack())
        self.enter_context(self._session)
        return self

    def variants(self, make, operations):
        """A communicator for each schedule, and one that tunes itself as it does by default."""
        made = {"default": self._communicators.enter_context(contextlib.closing(make()))}
        for schedule in operations[0].schedules:
            with calibration.override(dict.fromkeys(operations, always(schedule))):
                made[schedule.value] = self._communicators.enter_context(contextlib.closing(make()))
        return made

    def run(self, candidates, expected, reset=lambda: None):
        """Return each candidate's best variant and its microseconds a call, on the slowest rank.

        ``candidates`` maps names to variants, and those to calls that must return ``expected``.
        A short first pass picks each candidate's finalists, which then take turns.
        """
        finalists = {}
        for candidate, variants in candidates.items():
            timers = {name: self._timer(call, expected, reset) for name, call in variants.items()}
            first_pass = _slowest({name: timer(2) for name, timer in timers.items()})
            for name in sorted(first_pass, key=first_pass.get)[:FINALISTS]:
                finalists[candidate, name] = functools.partial(timers[name], REPLAYS)
        final = _slowest(paired(finalists, ROUNDS, rehearse=False))
        return {
            candidate: (name, final[candidate, name])
            for candidate, name in sorted(final, key=final.get)[::-1]
        }

    def _timer(self, call, expected, reset):
        call()
        with self._session.capture(next(self._labels), pool=self._pool) as graph:
            for _ in range(CALLS):
                result = call()

        def microseconds(replays):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            reset()
            result.fill_(torch.nan)
            graph.replay()  # lines the ranks up on the device
            graph.replay()
            start.record()
            for _ in range(replays):
                graph.replay()
            end.record()
            end.synchronize()
            if not torch.allclose(result, expected, rtol=0.03, atol=0.06):
                raise RuntimeError(f"{call} gave a wrong result")
            return start.elapsed_time(end) * 1e3 / (replays * CALLS)

        return microseconds


def _slowest(times):
    values = torch.tensor(list(times.values()))
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return dict(zip(times, values.tolist(), strict=True))

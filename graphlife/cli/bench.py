"""``graphlife bench``: times the schedules and the group's collective, and stores the plans."""

import argparse
import contextlib
import functools
import logging
import statistics
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress

from graphlife._session import CaptureSession
from graphlife.cli import common
from graphlife.comm import calibration
from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.comm.calibration import Calibration, Topology
from graphlife.comm.dcp import DcpExchange
from graphlife.comm.schedules import Operation, Plan, Schedule, always, fitted_plan
from graphlife.core.device import TRANSPORTS
from graphlife.core.errors import GraphlifeError
from graphlife.testing import Rank, run_ranks

_LARGEST = 4 << 20
_HEADS, _DIM = 4, 512  # of one rank, so a token is 4 KiB
_CALLS = 10
_ROUNDS = 5
_ROUND_SECONDS = 0.005
_TIMEOUT = 3600.0

_Call = Callable[[], torch.Tensor]


def describe(options: argparse.ArgumentParser) -> None:
    common.add_ranks(options, 2, "one for each visible GPU")
    options.add_argument(
        "--transport", choices=("auto", *TRANSPORTS), default="auto", help="default: auto"
    )


@common.without_traceback
def main(chosen: argparse.Namespace) -> int:
    device, transport = common.device_of(chosen), chosen.transport
    ranks = chosen.ranks or common.one_rank_for_each_gpu(device)
    calibration.save({})  # so that an unwritable file is found before the work is done
    if device == "cuda" and ranks > torch.cuda.device_count():
        print("Ranks share a GPU, so the figures say nothing of a link between GPUs.", flush=True)
    job, backend = functools.partial(_measure, transport), "nccl" if device == "cuda" else "gloo"
    found = run_ranks(job, ranks, device=device, backend=backend, timeout=_TIMEOUT)[0]
    if not isinstance(found, tuple):
        raise GraphlifeError(f"there is nothing to calibrate, as the kernels cannot run: {found}")
    topology, plans = found
    path = calibration.save({topology: Calibration(backend, plans)})
    print(f"\nFor {ranks} ranks over {topology.transport} memory, stored in {path}:")
    for operation, plan in plans.items():
        cutoff = plan.cutoff or 0
        ranges = (f"{name} up to {_kib(size)}, " for name, size in plan.largest(cutoff) if size)
        print(f"  {operation}: {''.join(ranges)}{'then' if cutoff else 'always'} {backend}")
    if device == "cuda":
        print(f"It serves a group of exactly these GPUs: {'; '.join(topology.devices)}.")
        print("For each other group, run it again with that group in CUDA_VISIBLE_DEVICES.")
    return 0


def _kib(nbytes: int) -> str:
    return f"{nbytes / 1024:.0f} KiB"


def _measure(transport: str, me: Rank) -> tuple[Topology, dict[Operation, Plan]] | str | None:
    """The plans, or what keeps the kernels from running."""
    if me.rank:
        logging.getLogger("graphlife").setLevel(logging.ERROR)  # warnings are the same on all
    scout = OneShotAllReduce(me.group, device=me.device, transport=transport)
    scout.close()
    if (topology := scout._topology) is None:
        return scout._obstacle
    console = Console(quiet=me.rank > 0, highlight=False, soft_wrap=True)
    plans = {}
    with Progress(console=console, transient=True) as progress:
        for operation in Operation:
            ours = [
                schedule for schedule in operation.schedules if schedule in scout._kernels.schedules
            ]
            heat = _Heat(me, operation, topology.transport, ours)
            kernel_times, group_times = {}, {}
            with contextlib.closing(heat):
                for nbytes in progress.track(heat.sizes, description=operation):
                    times = heat.microseconds(nbytes)
                    listed = ", ".join(f"{name} {spent:.1f}" for name, spent in times.items())
                    console.print(f"{operation} of {_kib(nbytes)}, in us: {listed}")
                    kernel_times[nbytes] = {schedule: times[schedule] for schedule in ours}
                    group_times[nbytes] = times[heat.backend]
            plans[operation] = fitted_plan(kernel_times, group_times)
    return topology, plans


class _Heat:
    """One operation, by a communicator for each schedule and one that always falls back."""

    def __init__(
        self, me: Rank, operation: Operation, transport: str, schedules: list[Schedule]
    ) -> None:
        self._me = me
        self._operation = operation
        self._heads = _HEADS * (me.world_size if operation is Operation.LSE_REDUCE else 1)
        least = self._heads * _DIM * torch.bfloat16.itemsize
        self.sizes = [least << n for n in range((_LARGEST // least).bit_length())]
        self.backend = str(dist.get_backend(me.group))
        plans = {self.backend: Plan(always(schedules[0]).steps, cutoff=0)}
        plans |= {schedule: always(schedule) for schedule in schedules}
        self._entrants: dict[str, OneShotAllReduce | DcpExchange] = {}
        for name, plan in plans.items():
            with calibration.imposed({operation: plan}, self.backend):
                self._entrants[name] = self._communicator(transport, self.sizes[-1] // least)

    def close(self) -> None:
        for communicator in self._entrants.values():
            communicator.close()

    def microseconds(self, nbytes: int) -> dict[str, float]:
        """Of one call in a graph, on the slowest rank. Every result must be the group's."""
        me, times, results = self._me, {}, {}
        session = CaptureSession(
            "bench", group=me.group, device=me.device, disposable=True, audit="off"
        )
        with session:
            for name, call in self._calls(nbytes):
                call()
                with session.capture(name) as graph:
                    for _ in range(_CALLS):
                        results[name] = call()
                times[name] = self._time(graph.replay) / _CALLS * 1e6
                if not torch.allclose(results[name], results[self.backend], rtol=0.05, atol=0.25):
                    raise GraphlifeError(
                        f"{self._operation} by {name} differs from {self.backend}'s result. "
                        "Do not use this transport here."
                    )
        return times

    def _communicator(self, transport: str, tokens: int) -> OneShotAllReduce | DcpExchange:
        group, device = self._me.group, self._me.device
        if self._operation is Operation.ALL_REDUCE:
            return OneShotAllReduce(group, max_bytes=_LARGEST, device=device, transport=transport)
        return DcpExchange(
            group,
            max_tokens=tokens,
            num_heads=_HEADS * self._me.world_size,
            head_dim=_DIM,
            device=device,
            transport=transport,
        )

    def _calls(self, nbytes: int) -> Iterator[tuple[str, _Call]]:
        shape, device = (nbytes // self.sizes[0], self._heads, _DIM), self._me.device
        torch.manual_seed(self._me.rank)
        x = torch.randn(shape, dtype=torch.bfloat16, device=device)
        for name, communicator in self._entrants.items():
            call = functools.partial(getattr(communicator, self._operation), x)
            if self._operation is Operation.LSE_REDUCE:
                call = functools.partial(call, x[..., 0].float(), base="e")
            yield name, call

    def _time(self, replay: Callable[[], None]) -> float:
        """The median seconds of a replay, the same on all ranks."""

        def slowest(replays: int) -> float:
            seconds = torch.tensor(self._seconds(replay, replays), device=self._me.device)
            dist.all_reduce(seconds, dist.ReduceOp.MAX, self._me.group)
            return seconds.item() / replays

        if (first := slowest(1)) > _ROUND_SECONDS:  # too slow for noise to matter
            return first
        return statistics.median(slowest(int(_ROUND_SECONDS / first)) for _ in range(_ROUNDS))

    def _seconds(self, replay: Callable[[], None], replays: int) -> float:
        replay()  # lines the ranks up
        if self._me.device.type == "cpu":
            began = time.perf_counter()
            for _ in range(replays):
                replay()
            return time.perf_counter() - began
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(replays):
            replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

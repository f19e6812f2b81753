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

_MAX_BYTES = 4 << 20
_HEADS, _DIM = 4, 512  # per rank, so a token is 4 KiB
_CALLS = 10
_SAMPLES = 5
_SAMPLE_SECONDS = 0.005
_TIMEOUT = 3600.0

_Call = Callable[[], torch.Tensor]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_rank_arguments(parser, 2, "one for each visible GPU")
    parser.add_argument(
        "--transport", choices=("auto", *TRANSPORTS), default="auto", help="default: auto"
    )


@common.without_traceback
def main(args: argparse.Namespace) -> int:
    device, transport = common.device_of(args), args.transport
    ranks = args.ranks or common.one_rank_for_each_gpu(device)
    calibration.save({})  # fail on an unwritable file now, not after the measurements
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
    """Return the topology and its plans, or the reason why the kernels cannot run."""
    if me.rank:
        logging.getLogger("graphlife").setLevel(logging.ERROR)  # warnings are the same on all
    probe = OneShotAllReduce(me.group, device=me.device, transport=transport)
    probe.close()
    if (topology := probe._topology) is None:
        return probe._disabled_reason
    console = Console(quiet=me.rank > 0, highlight=False, soft_wrap=True)
    plans = {}
    with Progress(console=console, transient=True) as progress:
        for operation in Operation:
            schedules = [s for s in operation.schedules if s in probe._kernels.schedules]
            benchmark = _Benchmark(me, operation, topology.transport, schedules)
            kernel_times, group_times = {}, {}
            with contextlib.closing(benchmark):
                for nbytes in progress.track(benchmark.sizes, description=operation):
                    times = benchmark.microseconds(nbytes)
                    listed = ", ".join(f"{name} {spent:.1f}" for name, spent in times.items())
                    console.print(f"{operation} of {_kib(nbytes)}, in us: {listed}")
                    kernel_times[nbytes] = {schedule: times[schedule] for schedule in schedules}
                    group_times[nbytes] = times[benchmark.backend]
            plans[operation] = fitted_plan(kernel_times, group_times)
    return topology, plans


class _Benchmark:
    """Times one operation with a communicator for each schedule, and one that always falls back."""

    def __init__(
        self, me: Rank, operation: Operation, transport: str, schedules: list[Schedule]
    ) -> None:
        self._me = me
        self._operation = operation
        self._heads = _HEADS * (me.world_size if operation is Operation.LSE_REDUCE else 1)
        token_bytes = self._heads * _DIM * torch.bfloat16.itemsize
        self.sizes = [token_bytes << n for n in range((_MAX_BYTES // token_bytes).bit_length())]
        max_tokens = self.sizes[-1] // token_bytes
        self.backend = str(dist.get_backend(me.group))
        # With no kernel for any operation, the group's collective is timed without a comparison.
        never = Plan(always(schedules[0]).steps, cutoff=0)
        plans = {self.backend: dict.fromkeys(Operation, never)}
        plans |= {schedule: {operation: always(schedule)} for schedule in schedules}
        self._communicators: dict[str, OneShotAllReduce | DcpExchange] = {}
        for name, plan in plans.items():
            with calibration.override(plan, self.backend):
                self._communicators[name] = self._new_communicator(transport, max_tokens)

    def close(self) -> None:
        for communicator in self._communicators.values():
            communicator.close()

    def microseconds(self, nbytes: int) -> dict[str, float]:
        """Time one captured call of each on the slowest rank, and check it against the group's."""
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

    def _new_communicator(self, transport: str, tokens: int) -> OneShotAllReduce | DcpExchange:
        group, device = self._me.group, self._me.device
        if self._operation is Operation.ALL_REDUCE:
            return OneShotAllReduce(group, max_bytes=_MAX_BYTES, device=device, transport=transport)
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
        for name, communicator in self._communicators.items():
            call = functools.partial(getattr(communicator, self._operation), x)
            if self._operation is Operation.LSE_REDUCE:
                call = functools.partial(call, x[..., 0].float(), base="e")
            yield name, call

    def _time(self, replay: Callable[[], None]) -> float:
        """Return the median seconds of a replay. All ranks get the same figure."""

        def slowest(replays: int) -> float:
            seconds = torch.tensor(self._seconds(replay, replays), device=self._me.device)
            dist.all_reduce(seconds, dist.ReduceOp.MAX, self._me.group)
            return seconds.item() / replays

        if (first := slowest(1)) > _SAMPLE_SECONDS:  # too slow for noise to matter
            return first
        return statistics.median(slowest(int(_SAMPLE_SECONDS / first)) for _ in range(_SAMPLES))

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

"""``graphlife bench``: times the schedules and the group's collective, and stores the plans."""

import argparse
import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator

import torch

from graphlife.cli import common
from graphlife.cli.doctor import machine
from graphlife.comm import calibration
from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.comm.calibration import Calibration, Topology
from graphlife.comm.dcp import DcpExchange
from graphlife.comm.schedules import GROUP, fitted_plan
from graphlife.comm.tuning import Times
from graphlife.core.device import TRANSPORTS
from graphlife.core.errors import GraphlifeError
from graphlife.testing import Rank, run_ranks

_TIMEOUT = 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_rank_arguments(parser, 2, "one for each visible GPU")
    parser.add_argument(
        "--transport", choices=("auto", *TRANSPORTS), default="auto", help="default: auto"
    )


@common.without_traceback
def main(args: argparse.Namespace) -> int:
    device = common.device_of(args)
    ranks = args.ranks or common.one_rank_for_each_gpu(device)
    calibration.save({})  # fail on an unwritable file now, not after the measurements
    for check in (*machine.versions(), *machine.gpus()):
        print(f"- {check.text}", flush=True)
    if device == "cuda" and ranks > torch.cuda.device_count():
        print("- Ranks share a GPU, so the figures say nothing of a link between GPUs.", flush=True)
    job = functools.partial(_measure, args.transport)
    backend = "nccl" if device == "cuda" else "gloo"
    found = run_ranks(job, ranks, device=device, backend=backend, timeout=_TIMEOUT)[0]
    if not isinstance(found, tuple):
        raise GraphlifeError(f"there is nothing to calibrate, as the kernels cannot run: {found}")
    topology, times = found
    for operation, by_size in times.items():
        print(f"\n{operation}, {ranks} ranks, {topology.transport} memory, microseconds a call:\n")
        print(*_table(by_size, backend), sep="\n")

    plans = {operation: fitted_plan(by_size) for operation, by_size in times.items()}
    print(f"\nStored in {calibration.save({topology: Calibration(backend, plans)})}:\n")
    for operation, plan in plans.items():
        cutoff = plan.cutoff or 0
        ranges = (f"{name} up to {_kib(size)} KiB, " for name, size in plan.largest(cutoff) if size)
        print(f"- {operation}: {''.join(ranges)}{'then' if cutoff else 'always'} {backend}")
    if device == "cuda":
        print(f"\nIt serves a group of exactly these GPUs: {'; '.join(topology.devices)}.")
        print("For each other group, run it again with that group in CUDA_VISIBLE_DEVICES.")
    return 0


def _kib(nbytes: int) -> str:
    return f"{nbytes / 1024:.0f}"


def _table(by_size: dict[int, dict[str, float]], backend: str) -> Iterator[str]:
    """Yield a Markdown table, whose columns also line up in a terminal."""
    names = list(next(iter(by_size.values())))
    titles = ["KiB", *(backend if name == GROUP else name for name in names)]
    widths = [max(len(title), 8) for title in titles]

    def row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(str.rjust, cells, widths))} |"

    yield row(titles)
    yield row(":".rjust(width, "-") for width in widths)
    for nbytes, times in by_size.items():
        yield row([_kib(nbytes), *(f"{times[name] * 1e6:.1f}" for name in names)])


def _measure(transport: str, me: Rank) -> tuple[Topology, Times] | str | None:
    """Return the topology and its times, or the reason why the kernels cannot run."""
    if me.rank:
        logging.getLogger("graphlife").setLevel(logging.ERROR)  # warnings are the same on all
    dcp = functools.partial(DcpExchange, max_tokens=1, num_heads=me.world_size, head_dim=8)
    times: Times = {}
    for make in (OneShotAllReduce, dcp):
        with calibration.override({}):
            communicator = make(me.group, device=me.device, transport=transport)
        with contextlib.closing(communicator):
            if (tuner := communicator._tuner) is None:
                return communicator._disabled_reason
            topology = tuner.topology
            times |= tuner.thoroughly()
    return topology, times

"""Captures, rolls back, replays and closes a graph on real ranks."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from graphlife._session import CaptureSession
from graphlife.cli.doctor.check import Check, failed, ok, warning
from graphlife.comm import calibration
from graphlife.comm.all_reduce import OneShotAllReduce
from graphlife.core.errors import CaptureAborted
from graphlife.core.ledger import live_resources
from graphlife.testing import InjectedFault, Rank, RanksFailed, inject, run_ranks

_TIMEOUT = 120
_REMEDY = "Run `graphlife demo` with GRAPHLIFE_LOG_DIR set, and `graphlife report` on that folder."


def run(ranks: int, device: str) -> Iterator[Check]:
    is_shared = device == "cuda" and ranks > torch.cuda.device_count()
    where = f"{ranks} ranks on {'the CPU' if device == 'cpu' else 'shared ' * is_shared + 'GPUs'}"
    env = {"GRAPHLIFE_LOG_DIR": "", "GRAPHLIFE_TUNING": "off"}
    try:
        results = run_ranks(_run_rank, ranks, device=device, timeout=_TIMEOUT, env=env)
    except RanksFailed as error:
        yield failed(f"{where}: {str(error).strip().splitlines()[-1]}", _REMEDY)
    else:
        yield ok(f"started {where}")
        yield from dict.fromkeys(check for checks in results for check in checks or ())


def _run_rank(me: Rank) -> list[Check]:
    checks: list[Check] = []

    def collect_warning(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and me.rank == 0:
            checks.append(warning(record.getMessage().partition("] ")[2], ""))
        return False

    logging.getLogger("graphlife").addFilter(collect_warning)
    with contextlib.closing(OneShotAllReduce(me.group, device=me.device)) as reduce:
        checks += _lifecycle(me, reduce)
        if (tuner := reduce._tuner) and me.device.type == "cuda" and me.rank == 0:
            topology, hint = tuner.topology, "no calibration yet (first use makes one)"
            plans = "calibrated schedules" if calibration.find(topology) else hint
            checks.append(ok(f"the kernels use {topology.transport} memory, and {plans}"))
    checks.append(_expect(not live_resources(), "everything is given back"))
    return checks


def _lifecycle(me: Rank, reduce: OneShotAllReduce) -> Iterator[Check]:
    x, out = torch.zeros(1024, device=me.device), torch.zeros(1024, device=me.device)
    has_kernel = reduce.route(x).backend == "kernel"  # else a warning has said why not

    def capture(session: CaptureSession) -> None:
        with session, session.capture("step"):
            out.copy_(reduce.all_reduce(x) if has_kernel else x * me.world_size)

    good, bad = (CaptureSession(name, group=me.group, device=me.device) for name in ("good", "bad"))
    with contextlib.closing(good):
        capture(good)
        with contextlib.suppress(InjectedFault, CaptureAborted), inject("capture.end", rank=1):
            capture(bad)
        yield _expect(bad.state == "rolled_back", "a failure on one rank rolls back on all")
        x.fill_(3)
        good.graphs["step"].replay()
        what = "all-reduce" if has_kernel else "graph"
        yield _expect(bool(out.eq(3 * me.world_size).all()), f"a captured {what} replays right")


def _expect(passed: bool, text: str) -> Check:
    return ok(text) if passed else failed(f"it is not so that {text}", _REMEDY)

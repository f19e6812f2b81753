"""Runs a function on several real processes that form a ``torch.distributed`` group."""

import contextlib
import datetime
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import attrs
import cloudpickle
import torch
import torch.distributed as dist

from graphlife import _torch_compat
from graphlife.core.deadline import Deadline, checked_timeout
from graphlife.core.errors import GraphlifeError, UsageError

_T = TypeVar("_T")

_LOOPBACK = "127.0.0.1"
_AFTER_FAILURE = 5.0  # seconds for the other ranks to report what they saw
_TO_EXIT = 10.0


class RanksFailed(GraphlifeError):
    """Some ranks of `run_ranks` raised, died or ran out of time. The text has each one's story."""


@attrs.frozen
class Rank:
    """What `run_ranks` passes to its function."""

    rank: int
    world_size: int
    device: torch.device
    group: dist.ProcessGroup


@attrs.frozen
class _Plan:
    function: bytes
    world_size: int
    device: str
    backend: str
    timeout: float
    environment: dict[str, str]
    port: int


def run_ranks(
    function: Callable[[Rank], _T],
    world_size: int,
    *,
    device: str = "cpu",
    backend: str = "gloo",
    timeout: float = 120.0,
    env: Mapping[str, str] | None = None,
    may_die: Collection[int] = (),
) -> list[_T | None]:
    """Call ``function(Rank)`` in ``world_size`` new processes, and return the results by rank.

    Rank 0 hosts the store, and all traffic stays on loopback. A script that calls this needs the
    ``if __name__ == "__main__"`` guard of `multiprocessing`.

    Args:
        function: May be a closure or a lambda.
        device: ``"cpu"`` or ``"cuda"``. Each rank has a GPU of its own while there are enough.
        backend: ``"gloo"``, ``"nccl"``, or another of torch's names.
        timeout: Seconds until the ranks print their stacks and are killed.
        env: Variables to set in the ranks before they start CUDA. With the loader's, such as
            ``LD_PRELOAD``, each rank starts a new interpreter, which is slower.
        may_die: Ranks that the test kills. Their result is ``None``. torch's NCCL watchdog is
            told not to end the other ranks for that.

    Raises:
        RanksFailed: A rank raised, died unexpectedly or ran out of time.
    """
    if type(world_size) is not int or world_size < 1:
        raise UsageError(f"the number of ranks is {world_size!r}. Pass 1 or more.")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.device_count()):
        raise UsageError(f"there is no device {device!r} here. Pass 'cpu', or 'cuda' with a GPU.")
    deadline = Deadline(checked_timeout(timeout, "run_ranks"))
    loader = {name: value for name, value in (env or {}).items() if name.startswith("LD_")}
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(["graphlife._session"])  # imported once, not once per rank
    context = multiprocessing.get_context("spawn") if loader else forking
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    try:
        with socket.create_server((_LOOPBACK, 0)) as listener:
            payload, environment = cloudpickle.dumps(function), {**os.environ, **(env or {})}
            if may_die:
                environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            port = listener.getsockname()[1]
            plan = _Plan(payload, world_size, device, backend, timeout, environment, port)
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                pipes.append(ours)
                with theirs, _inherited(loader):
                    arguments = (plan, rank, theirs, None if rank else listener)
                    process = context.Process(target=_serve, args=arguments, name=f"rank-{rank}")
                    process.start()
                processes.append(process)
        return _collect(processes, pipes, deadline, may_die)
    finally:
        for pipe in pipes:
            pipe.close()
        leaving = Deadline(_TO_EXIT)
        for started in processes:
            started.join(leaving.remaining)
            started.kill()
            started.join(_TO_EXIT)


@contextlib.contextmanager
def _inherited(variables: dict[str, str]) -> Iterator[None]:
    """`multiprocessing` cannot give a new interpreter an environment other than our own."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _collect(
    processes: list[BaseProcess],
    pipes: list[Connection],
    deadline: Deadline,
    may_die: Collection[int],
) -> list[Any]:
    results: list[Any] = [None] * len(pipes)
    failures: list[str] = []
    running = {pipe: rank for rank, pipe in enumerate(pipes)}
    while running and multiprocessing.connection.wait(running, deadline.remaining):
        for pipe in [pipe for pipe in running if pipe.poll()]:
            rank = running.pop(pipe)
            try:
                results[rank], failure = cloudpickle.loads(pipe.recv_bytes())
            except (EOFError, ConnectionError):
                processes[rank].join(_TO_EXIT)
                failure = rank not in may_die and f"died with status {processes[rank].exitcode}"
            if failure:
                failures.append(f"rank {rank} {failure}")
                deadline = Deadline(min(deadline.remaining, _AFTER_FAILURE))
    for rank in running.values():
        failures.append(f"rank {rank} did not finish; its stack is on standard error")
        if (pid := processes[rank].pid) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
    if failures:
        raise RanksFailed(
            "\n\n".join(["not every rank succeeded, first failure first:", *failures])
        )
    return results


def _serve(plan: _Plan, rank: int, parent: Connection, listener: socket.socket | None) -> None:
    def leave_with_parent() -> None:
        """A rank that is done stays until all are, since its peers may still talk to it."""
        parent.poll(plan.timeout + _TO_EXIT)
        sys.stdout.flush()
        os._exit(0)

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    watchdog = threading.Thread(target=leave_with_parent, daemon=True)
    watchdog.start()
    try:
        me = _join_group(plan, rank, listener)
        report = cloudpickle.dumps((cloudpickle.loads(plan.function)(me), None))
    except BaseException:  # noqa: BLE001 - the parent raises it
        report = cloudpickle.dumps((None, f"raised:\n{traceback.format_exc()}"))
    parent.send_bytes(report)
    watchdog.join(plan.timeout + 2 * _TO_EXIT)


def _join_group(plan: _Plan, rank: int, listener: socket.socket | None) -> Rank:
    os.environ.clear()
    os.environ.update(plan.environment, RANK=str(rank), WORLD_SIZE=str(plan.world_size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(max(1, torch.get_num_threads() // plan.world_size))
    device = torch.device("cpu")
    if plan.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if plan.world_size > torch.cuda.device_count():
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks on one host's GPU
    timeout = datetime.timedelta(seconds=plan.timeout)
    store = _torch_compat.TCPStore(
        _LOOPBACK,
        plan.port,
        plan.world_size,
        is_master=listener is not None,
        timeout=timeout,
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group(
        plan.backend, store=store, rank=rank, world_size=plan.world_size, timeout=timeout
    )
    return Rank(rank, plan.world_size, device, _torch_compat.default_group())

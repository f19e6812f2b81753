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
_FAILURE_GRACE = 5.0  # seconds for the other ranks to report what they saw
_EXIT_TIMEOUT = 10.0


class RanksFailed(GraphlifeError):
    """Some ranks of `run_ranks` raised, died or timed out. The message has each failure."""


@attrs.frozen
class Rank:
    """What `run_ranks` passes to its function."""

    rank: int
    world_size: int
    device: torch.device
    group: dist.ProcessGroup


@attrs.frozen
class _Launch:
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
        RanksFailed: A rank raised, died unexpectedly or timed out.
    """
    if type(world_size) is not int or world_size < 1:
        raise UsageError(f"the number of ranks is {world_size!r}. Pass 1 or more.")
    if device not in ("cpu", "cuda") or (device == "cuda" and not torch.cuda.device_count()):
        raise UsageError(f"there is no device {device!r} here. Pass 'cpu', or 'cuda' with a GPU.")
    deadline = Deadline(checked_timeout(timeout, "run_ranks"))
    loader_env = {name: value for name, value in (env or {}).items() if name.startswith("LD_")}
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(["graphlife._session"])  # imported once, not once per rank
    context = multiprocessing.get_context("spawn") if loader_env else forking
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    try:
        with socket.create_server((_LOOPBACK, 0)) as listener:
            payload, environment = cloudpickle.dumps(function), {**os.environ, **(env or {})}
            if may_die:
                environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")
            port = listener.getsockname()[1]
            launch = _Launch(payload, world_size, device, backend, timeout, environment, port)
            for rank in range(world_size):
                parent_end, child_end = context.Pipe()
                pipes.append(parent_end)
                with child_end, _set_environment(loader_env):
                    args = (launch, rank, child_end, None if rank else listener)
                    process = context.Process(target=_run_rank, args=args, name=f"rank-{rank}")
                    process.start()
                processes.append(process)
        return _collect(processes, pipes, deadline, may_die)
    finally:
        for pipe in pipes:
            pipe.close()
        exit_deadline = Deadline(_EXIT_TIMEOUT)
        for started in processes:
            started.join(exit_deadline.remaining)
            started.kill()
            started.join(_EXIT_TIMEOUT)


@contextlib.contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    """Set ``variables`` for the block: `multiprocessing` gives a child only our own environment."""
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
                processes[rank].join(_EXIT_TIMEOUT)
                failure = rank not in may_die and f"died with status {processes[rank].exitcode}"
            if failure:
                failures.append(f"rank {rank} {failure}")
                deadline = Deadline(min(deadline.remaining, _FAILURE_GRACE))
    for rank in running.values():
        failures.append(f"rank {rank} did not finish; its stack is on standard error")
        if (pid := processes[rank].pid) is not None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
    if failures:
        heading = "not every rank succeeded, first failure first:"
        raise RanksFailed("\n\n".join([heading, *failures]))
    return results


def _run_rank(
    launch: _Launch, rank: int, parent: Connection, listener: socket.socket | None
) -> None:
    def exit_with_parent() -> None:
        """Exit once the parent closes the pipe. Until then, peers may still talk to this rank."""
        parent.poll(launch.timeout + _EXIT_TIMEOUT)
        sys.stdout.flush()
        os._exit(0)

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    watchdog = threading.Thread(target=exit_with_parent, daemon=True)
    watchdog.start()
    try:
        me = _join_group(launch, rank, listener)
        report = cloudpickle.dumps((cloudpickle.loads(launch.function)(me), None))
    except BaseException:  # noqa: BLE001 - the parent raises it
        report = cloudpickle.dumps((None, f"raised:\n{traceback.format_exc()}"))
    parent.send_bytes(report)
    watchdog.join(launch.timeout + 2 * _EXIT_TIMEOUT)


def _join_group(launch: _Launch, rank: int, listener: socket.socket | None) -> Rank:
    os.environ.clear()
    os.environ.update(launch.environment, RANK=str(rank), WORLD_SIZE=str(launch.world_size))
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.set_num_threads(max(1, torch.get_num_threads() // launch.world_size))
    device = torch.device("cpu")
    if launch.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if launch.world_size > torch.cuda.device_count():
            os.environ["NCCL_HOSTID"] = f"rank-{rank}"  # NCCL refuses two ranks on one host's GPU
    timeout = datetime.timedelta(seconds=launch.timeout)
    store = _torch_compat.TCPStore(
        _LOOPBACK,
        launch.port,
        launch.world_size,
        is_master=listener is not None,
        timeout=timeout,
        master_listen_fd=listener.detach() if listener else None,
    )
    dist.init_process_group(
        launch.backend, store=store, rank=rank, world_size=launch.world_size, timeout=timeout
    )
    return Rank(rank, launch.world_size, device, _torch_compat.default_group())

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureSession, DcpExchange, OneShotAllReduce, UsageError
from graphlife.comm import calibration
from graphlife.comm.schedules import Operation, Schedule, always
from tests.support import ROOT

ENDS = {"destroy": dist.destroy_process_group, "abort": dist.distributed_c10d._abort_process_group}
SHORT = 3.0
"""A timeout that a test means to run out."""

SLACK = 2.5
"""What a rollback may take on top of its deadline. Less than SHORT, so no wait can run twice."""


def session(me, name="boot", **options):
    return CaptureSession(name, group=me.group, device=me.device, **{"timeout": 60, **options})


def communicator(me, **options):
    return OneShotAllReduce(me.group, device=me.device, **{"timeout": 60, **options})


def exchange(me, **options):
    geometry = {"max_tokens": 8, "num_heads": 2 * me.world_size, "head_dim": 16}
    return DcpExchange(me.group, device=me.device, **{"timeout": 60, **geometry, **options})


def backend_for(device):
    """The one whose collectives that device can capture."""
    return "nccl" if device == "cuda" else "gloo"


def capture_sum(me, owner, label="sum", group=None, style="own"):
    """A graph with torch's own all-reduce, and its result."""
    x = torch.ones(64, device=me.device)

    def work():
        y = x * 1
        dist.all_reduce(y, group=group)
        return y

    work()
    graph, result = capture_in(owner, style, label, work)
    result.input = x
    return graph, result


def register_a_pool(me):
    """With NCCL, on a GPU."""
    if me.device.type == "cuda":
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            torch.empty(64, device=me.device)
        me.group._get_backend(me.device).register_mem_pool(pool)


def schedules(me):
    """The CPU has one."""
    return list(Schedule) if me.device.type == "cuda" else [Schedule.PUSH]


def transports(me):
    return ["peer", "host"] if me.device.type == "cuda" else ["auto"]


def scheduled(schedule):
    """Communicators made within use ``schedule`` for all that can."""
    return calibration.override({o: always(schedule) for o in Operation if schedule in o.schedules})


def part(me, size=64, seed=0, dtype=torch.float32, rank=None):
    """What one rank adds. Every rank can make every rank's."""
    generator = torch.Generator().manual_seed(seed * 64 + (me.rank if rank is None else rank))
    return torch.randn(size, generator=generator).to(me.device, dtype)


def total(me, size=64, seed=0, dtype=torch.float32, ranks=None):
    """The exact bits that the kernel promises: fp32 sums in rank order."""
    first, *rest = (part(me, size, seed, dtype, r).float() for r in ranks or range(me.world_size))
    return sum(rest, first).to(dtype)


def capture_foreign(work, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = work()
    return graph, result


def capture_in(owner, style, label, work, **options):
    """Capture by ``owner.capture`` or, in the foreign style, as other code would."""
    if style == "foreign":
        return capture_foreign(work, **options)
    with owner.capture(label, **options) as graph:
        return graph, work()


def canaries(like, count=16):
    """Sevens in freshly allocated memory, which is where freed memory goes."""
    return [torch.full_like(like, 7) for _ in range(count)]


def are_intact(canaries):
    return all(canary.eq(7).all() for canary in canaries)


def kinds(findings):
    return [finding.kind for finding in findings]


def synchronize(me):
    if me.device.type == "cuda":
        torch.cuda.synchronize()


def command(*words, status=0, env=None, timeout=900, **options):
    """Run a program to its end. ``env`` is added to ours; a ``status`` of ``None`` accepts any."""
    options.update(capture_output=True, text=True, env={**os.environ, **(env or {})})
    done = subprocess.run(list(map(str, words)), timeout=timeout, **options)
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def python(*words, **options):
    return command(sys.executable, *words, **options)


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def only(device):
    """Variables under which that device is the default one."""
    return {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}


def library_path_with_cuda():
    """The memory saver is loaded before torch, which would bring the CUDA runtime along."""
    mapped = Path("/proc/self/maps").read_text().split()
    runtime = next(Path(path).parent for path in mapped if "/libcudart." in path)
    return os.pathsep.join(filter(None, [str(runtime), os.environ.get("LD_LIBRARY_PATH")]))


def wait_for(path):
    """Orders ranks through a file, without touching the group under test."""
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.02)


def await_both_devices(me, folder):
    synchronize(me)
    (folder / str(me.rank)).touch()
    wait_for(folder / str(1 - me.rank))


def lose_rank_1(me, folder):
    await_both_devices(me, folder)
    if me.rank == 1:
        os._exit(1)


def group_of_its_own(me):
    """Collective."""
    return [dist.new_group([rank]) for rank in range(me.world_size)][me.rank]


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def pid_of_the_stores_host(me):
    """Collective."""
    pids = [None] * me.world_size
    dist.all_gather_object(pids, os.getpid())
    return pids[0]


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def read_events(folder, rank):
    return [json.loads(line) for line in (folder / f"rank-{rank}.jsonl").read_text().splitlines()]


def refused(match):
    return pytest.raises(UsageError, match=rf"^\[rank \d\] .*{match}")


def list_as_installed(folder, name, release):
    """Returns ``folder``, which must then come first on the path."""
    (info := folder / f"{name}-{release}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
    return folder


def logged(folder, name):
    return [event for event in read_events(folder, 0) if event["event"] == name]


def declared(resources):
    """Without the tensors that the audit pins."""
    return [resource for resource in resources if resource.kind != "pinned"]


def names(resources):
    return [resource.name for resource in declared(resources)]

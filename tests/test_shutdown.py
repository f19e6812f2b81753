"""Nothing hangs at the end: not shutdown(), not beside a dead peer, not the interpreter."""

import concurrent.futures
import gc
import time

import pytest
import torch
import torch.distributed as dist

import graphlife
from graphlife import (
    CaptureSession,
    GraphlifeError,
    Workspace,
    configure_logging,
    live_resources,
    shutdown,
)
from graphlife.testing import inject
from tests.support.helpers import (
    SHORT,
    SLACK,
    backend_for,
    capture_foreign,
    capture_sum,
    communicator,
    exchange,
    logged,
    lose_rank_1,
    part,
    python,
    read_events,
    refused,
    register_a_pool,
    session,
    wait_for,
)


def test_one_call_closes_everything_in_order(run, device, style, tmp_path):
    @run(2, backend=backend_for(device))
    def _(me):
        configure_logging(tmp_path)
        reduce, dropped, scratch = communicator(me), exchange(me), Workspace("w", device=me.device)
        reduce.all_reduce(part(me))
        dropped.warmup()
        Workspace("dropped", device=me.device).get(8, torch.uint8)
        scratch.get(8, torch.uint8)
        sessions, kept = [session(me, "first"), session(me, "asleep"), session(me, "dropped")], []
        for owner in sessions:
            with owner:
                reduce.warmup()
                owner.defer("undo", lambda: kept.append(dist.is_initialized()))
                kept.append(capture_sum(me, owner, style=style))
        sessions[1].suspend()
        del sessions[2], owner, dropped
        gc.collect()

        shutdown()
        assert not dist.is_initialized() and kept[3:] == [True] * 3
        assert [owner.state for owner in sessions] == ["closed"] * 2
        with refused("is closed"):
            reduce.all_reduce(part(me))
        with refused("is closed"):
            scratch.get(8, torch.uint8)
        shutdown()
        reduce.close()

    released = [event["kind"] for event in logged(tmp_path, "resource.released")[2:]]
    order = [kind for kind in released if kind in ("graph", "channel", "deferred")]
    assert order == ["graph"] * 3 + ["channel"] * 5 + ["deferred"] * 3
    assert logged(tmp_path, "group.ending") == []


def test_the_groups_can_be_kept(run, device):
    @run(2, backend=backend_for(device))
    def _(me):
        for _ in range(2):
            with session(me) as boot:
                graph, result = capture_sum(me, boot)
            graph.replay()
            assert result.eq(2).all()
            shutdown(destroy_groups=False)
            assert boot.state == "closed"


def test_shutdown_refuses_and_changes_nothing(run):
    @run()
    def _(me):
        with session(me, "old") as old:
            old.defer("undo", lambda: None)
        with session(me), refused("while 'boot' is open"):
            shutdown()
        with refused("the timeout of shutdown"):
            shutdown(timeout=0)
        with refused("destroy_groups of shutdown"):
            shutdown(destroy_groups="no")
        assert old.state == "committed" and dist.is_initialized()
        shutdown()


@pytest.mark.cuda
def test_shutdown_ends_watched_graphs(run):
    @run(2, backend="nccl")
    def _(me):
        x = part(me)
        with graphlife.watch():
            kept = capture_foreign(lambda: dist.all_reduce(x))
        shutdown(timeout=30)
        with pytest.raises(
            RuntimeError, match=r"preceding successful capture|capture_end\(\) must"
        ):
            kept[0].replay()


@pytest.mark.cpu
def test_a_failed_farewell_to_the_store_is_logged(run, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        with inject("shutdown.store", rank=0):
            shutdown(destroy_groups=False)
        dist.barrier()

    (event,) = logged(tmp_path, "store.silent")
    assert "injected at shutdown.store" in event["error"]


@pytest.mark.parametrize("end", ["shutdown", "destroy"])
@pytest.mark.parametrize("is_replaying", [False, True], ids=["idle", "replaying"])
def test_a_dead_peer_costs_only_the_deadline(run, device, end, is_replaying, tmp_path):
    if is_replaying and device == "cpu":
        pytest.skip("a replay on the CPU is over when it returns")

    @run(2, backend=backend_for(device), may_die=[1], leaks=True)
    def _(me):
        configure_logging(tmp_path)
        reduce = communicator(me)
        with session(me, timeout=SHORT) as boot:
            reduce.warmup()
            graph, _ = capture_sum(me, boot)
            register_a_pool(me)
        graph.replay()
        lose_rank_1(me, tmp_path)
        if is_replaying:
            graph.replay()  # NCCL's kernel now waits for ever

        began, waits = time.monotonic(), 1 + is_replaying
        if end == "destroy":
            dist.destroy_process_group()
        with pytest.raises(GraphlifeError, match="rank 1 may still map it"):
            shutdown(timeout=SHORT) if end == "shutdown" else boot.close()
        # Our own kernels get a second to give up, and the peer another to sign off.
        assert time.monotonic() - began < waits * (SHORT + 1) + SLACK
        assert not dist.is_initialized()
        assert [resource.kind for resource in live_resources()] == ["channel"]
        assert torch.ones(1, device=me.device).item() == 1

    assert [event["kind"] for event in logged(tmp_path, "resource.kept")] == ["channel"]
    assert len(logged(tmp_path, "group.aborted")) == is_replaying


@pytest.mark.cpu
def test_a_gloo_collective_that_no_peer_joins_makes_an_error_and_no_hang(run, tmp_path):
    @run(2)
    def _(me):
        groups = [dist.new_group()]
        if me.rank == 1:
            wait_for(tmp_path / "refused")
            dist.all_reduce(part(me), group=groups.pop())
            return
        dist.all_reduce(part(me), group=groups.pop(), async_op=True)
        for _ in range(2):
            with pytest.raises(GraphlifeError, match=r"wait for a peer.*restart the process"):
                shutdown(timeout=1)
        (tmp_path / "refused").touch()


@pytest.mark.cpu
def test_rank_0_keeps_the_store_for_peers_that_repeat_their_shutdown_later(run, tmp_path):
    @run(3)
    def _(me):
        group = [dist.new_group([0]), dist.new_group([1, 2])][me.rank > 0]
        with CaptureSession("boot", group=group, device=me.device, timeout=60) as boot:
            capture_sum(me, boot, group=group)
        dist.barrier()
        with inject("release.wait"), pytest.raises(GraphlifeError, match="still holds one"):
            shutdown(timeout=1)
        if me.rank > 0:
            time.sleep(SHORT)
            (tmp_path / "came").touch()
        shutdown(timeout=60)
        assert (tmp_path / "came").exists() and not dist.is_initialized()


def test_a_last_reference_dropped_after_the_group_only_warns(run, device, tmp_path):
    @run(2, backend=backend_for(device), leaks=True)
    def _(me):
        configure_logging(tmp_path)
        store, reduce = me.group.get_group_store(), communicator(me)
        reduce.warmup()
        with session(me) as boot, CaptureSession("target") as target:
            reduce.warmup()
            capture_sum(me, target)
        dist.destroy_process_group()
        if me.rank == 1:
            wait_for(tmp_path / "dropped")
            return
        before, earlier = (store.num_keys(), live_resources()), len(read_events(tmp_path, 0))
        with pytest.warns((ResourceWarning, RuntimeWarning)) as caught:
            del boot, target, reduce
            gc.collect()
        assert len(caught) == 2
        assert (store.num_keys(), live_resources()) == before
        since = sorted((e["event"], e["session"]) for e in read_events(tmp_path, 0)[earlier:])
        assert since == [("session.dropped", "all_reduce#0/eager/0"), ("session.dropped", "boot")]
        (tmp_path / "dropped").touch()


PROGRAM = """
import atexit, ctypes, os, sys, time
import torch, torch.distributed as dist

rank, device, ending, folder = int(sys.argv[1]), *sys.argv[2:]
if ending == "destroy at exit":
    atexit.register(dist.destroy_process_group)
import graphlife

if device == "cuda":
    torch.cuda.set_device(rank % torch.cuda.device_count())
backend = "nccl" if device == "cuda" else "gloo"
dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=2)
x = torch.ones(64, device=device)
reduce = graphlife.OneShotAllReduce(dist.group.WORLD, device=device, timeout=600)
with graphlife.CaptureSession("boot", group=dist.group.WORLD, device=device) as boot:
    dist.all_reduce(x)
    with boot.capture("torch's") as torchs:
        dist.all_reduce(x)
    with boot.capture("ours") as ours:
        reduce.all_reduce(x)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(boot))  # as an extension module might keep it
torchs.replay()
x.sum().item()
time.sleep(1)  # gloo's thread aborts the process if it drops a tensor while Python ends
if ending == "shutdown at exit":
    atexit.register(lambda: (graphlife.shutdown(), print("shut down")))
elif ending == "raise":
    raise KeyError
elif ending.startswith("alone"):
    if rank == 1:
        os._exit(0)
    (ours if ending == "alone in our kernel" else torchs).replay()
"""


@pytest.mark.parametrize(
    "ending",
    [
        "return",
        "raise",
        "destroy at exit",
        "shutdown at exit",
        "alone in NCCL",
        "alone in our kernel",
    ],
)
def test_the_interpreter_exits(device, ending, tmp_path):
    if ending.startswith("alone") and device == "cpu":
        pytest.skip("a replay on the CPU is over when it returns")

    def start(rank):
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        env["NCCL_HOSTID"] = f"rank-{rank}"
        env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"  # else nccl2 kills a rank whose peer has left
        words = "-c", PROGRAM, rank, device, ending, tmp_path
        return python(*words, status=int(ending == "raise"), env=env, timeout=100)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        for done in pool.map(start, range(2)):
            assert "atexit" not in done.stderr
            assert ("shut down" in done.stdout) == (ending == "shutdown at exit")


MISSED = """
import datetime, pathlib, sys, time
import torch, torch.distributed as dist
import graphlife

rank, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
x, group = torch.ones(64), dist.group.WORLD
options = dist.AllreduceOptions()
if sys.argv[3] == "its own":
    options.timeout = datetime.timedelta(hours=1)
with graphlife.CaptureSession("boot", group=group, device="cpu", timeout=3) as boot:
    with boot.capture("sum") as graph:
        group.allreduce([x], options).wait()
if rank == 0:
    try:
        graph.replay()
    except graphlife.ChannelBroken as error:
        print(error)
    graphlife.shutdown(timeout=1)
    time.sleep(1)  # gloo's thread aborts the process if it drops a tensor while Python ends
while rank == 1 and not (folder / "exited").exists():
    time.sleep(0.1)
"""


@pytest.mark.cpu
@pytest.mark.parametrize("whose_timeout", ["the group's", "its own"])
def test_the_interpreter_exits_after_a_replay_that_a_living_peer_missed(whose_timeout, tmp_path):
    def start(rank):
        words, env = ("-c", MISSED, rank, tmp_path, whose_timeout), {"GLOO_SOCKET_IFNAME": "lo"}
        try:
            return python(*words, env=env, timeout=60 + 30 * rank)
        finally:
            (tmp_path / "exited").touch()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        alone, _ = pool.map(start, range(2))
    assert "failed in a replay" in alone.stdout

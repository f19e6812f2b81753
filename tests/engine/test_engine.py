"""The lifecycle that adapters share, driven directly. Engines drive it in their own tests."""

import contextlib
import functools
import logging
import os
import signal
import subprocess
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, GraphlifeError, StaleGraph, current_session, live_resources
from graphlife.comm import calibration
from graphlife.comm.schedules import Operation, Schedule, always
from graphlife.core import processes
from graphlife.engine.communicators import EngineCommunicators
from graphlife.engine.features import FeatureSet
from graphlife.engine.graphs import last_graph_launcher, retain_workspace
from graphlife.engine.rank import RankState
from graphlife.engine.settings import EngineSettings
from graphlife.engine.votes import graphs_are_valid
from graphlife.engine.wrappers import custom_all_reduce_capture
from graphlife.testing import inject
from tests.support.helpers import (
    SHORT,
    communicator,
    group_of_its_own,
    part,
    read_events,
    total,
    wait_for,
)

pytestmark = pytest.mark.cpu


def start(me, timeout=60, features=None, communicators=None):
    features = features or FeatureSet("an engine", True, [])
    communicators = communicators or EngineCommunicators(list, print)
    return RankState(EngineSettings(timeout=timeout), features, me.device, communicators)


def boot_each(me, engine, names=("boot", "recapture")):
    """Returns the boots, and the session of each one's graph."""
    boots, managers = [], []
    for name in names:
        with engine.boots.transaction(name, me.group, me.group):
            boots.append(current_session())
            current_session().defer("undo", lambda: None)
            with engine.boots.nested_session("manager"), current_session().capture("decode"):
                managers.append(current_session())
    return boots, managers


def test_an_engine_boots_sleeps_and_closes(run):
    @run(2)
    def _(me):
        engine, x, results = start(me), part(me), {}
        engine.dispatch.adopt(reduce := communicator(me))
        assert (
            engine.dispatch.channel_bytes
            == sum(resource.nbytes for resource in live_resources())
            > 0
        )
        with engine.boots.transaction("boot", me.group, me.group):
            for name in ("target", "draft", "draft"):
                with engine.boots.nested_session(name):
                    with current_session().capture("decode") as graph:
                        results[graph] = reduce.all_reduce(x)
                    engine.votes.synchronize()
                    engine.votes.barrier("the end of a manager")
        owners = [resource.owner for resource in live_resources() if resource.kind == "graph"]
        assert owners == ["boot/target", "boot/draft", "boot/draft#2"]
        assert engine.sleep.pause(["weights"]) == {"weights"}
        assert engine.sleep.pause(["weights", "cache"]) == {"cache"}
        for tag in ("cache", "weights"):
            with pytest.raises(StaleGraph, match="suspended"):
                graph.replay()
            engine.sleep.wake([tag])
        for graph, result in results.items():
            graph.replay()
            assert torch.equal(result, total(me))
        engine.shutdown.close()


def test_pipeline_stages_capture_their_own_graphs_and_fail_together(run):
    @run(2)
    def _(me):
        engine, stage = start(me), group_of_its_own(me)

        def boot(fails):
            with engine.boots.transaction("boot", me.group, stage):
                for number in range(1 + me.rank):
                    with current_session().capture(f"piece/{number}"):
                        pass
                if fails and me.rank == 1:
                    raise KeyError

        with pytest.raises(KeyError if me.rank else CaptureAborted):
            boot(fails=True)
        assert live_resources() == []
        boot(fails=False)
        assert [resource.owner for resource in live_resources()] == ["boot/stage"] * (1 + me.rank)
        engine.shutdown.close()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_failed_pause_leaves_every_boot_awake(run, is_late):
    @run(2)
    def _(me):
        _, managers = boot_each(me, engine := start(me, SHORT))
        with (
            inject("suspend", dist.barrier if is_late else None, rank=1, skip=1),
            pytest.raises(RuntimeError, match="did not reach" if is_late else "injected"),
        ):
            engine.sleep.pause(["cache"])
        if is_late and me.rank == 0:
            dist.barrier()
        dist.barrier()
        for manager in managers:
            manager.graphs["decode"].replay()
        assert engine.sleep.pause(["cache"]) == {"cache"}
        engine.shutdown.close()


def test_a_failed_wake_leaves_every_boot_asleep(run):
    @run(2)
    def _(me):
        boots, _ = boot_each(me, engine := start(me))
        engine.sleep.pause(["cache"])
        with inject("resume", rank=1, skip=1), pytest.raises(RuntimeError, match="injected"):
            engine.sleep.wake(None)
        assert [boot.state for boot in boots] == ["suspended"] * 2
        engine.sleep.wake(None)
        assert [boot.state for boot in boots] == ["committed"] * 2
        engine.shutdown.close()


def test_ranks_that_differ_in_their_boots_do_not_pause(run):
    @run(2)
    def _(me):
        boots, _ = boot_each(me, engine := start(me))
        if me.rank == 1:
            boots[1].close()
        with pytest.raises(CaptureAborted, match=r"different work.*'recapture'"):
            engine.sleep.pause(["cache"])
        assert boots[0].state == "committed"
        engine.shutdown.close()


def test_an_old_boot_that_fails_to_close_does_not_hold_back_another(run):
    @run(2)
    def _(me):
        _, managers = boot_each(me, engine := start(me), ("kept", "first", "second"))
        for manager in managers[1:]:
            manager.close()
        with (
            inject("release.local", rank=1),
            pytest.raises(GraphlifeError, match="injected"),
            engine.boots.transaction("failed", me.group, me.group),
        ):
            pass
        with engine.boots.transaction("next", me.group, me.group):
            pass
        engine.sleep.pause(["cache"])
        engine.sleep.wake(None)
        managers[0].graphs["decode"].replay()
        engine.shutdown.close()


def test_an_old_boot_is_closed_only_once_it_has_no_graph_on_any_rank(run):
    @run(2, timeout=40)
    def _(me):
        engine, stage = start(me), group_of_its_own(me)
        boots = []
        for capturing in ([1], [], [0, 1]):
            with engine.boots.transaction("boot", me.group, stage):
                boots.append(current_session())
                if me.rank in capturing:
                    with current_session().capture("decode"):
                        pass
        engine.sleep.pause(["cache"])
        assert [boot.state for boot in boots] == ["suspended", "closed", "suspended"]
        engine.shutdown.close()


def test_a_workspace_is_retained_as_long_as_the_graph_that_used_it(run):
    @run(env={"GRAPHLIFE_AUDIT": "off"})
    def _(me):
        engine, scratch = start(me), torch.zeros(8)
        reference = weakref.ref(scratch)
        with engine.boots.transaction("boot", me.group, me.group):
            boot = current_session()
            retain_workspace("scratch", scratch)
            assert boot.resources == []
            mark = boot.checkpoint()
            with boot.capture("decode"):
                retain_workspace("scratch", scratch)
                retain_workspace("scratch", scratch)
            del scratch
            assert reference() is not None
            assert [resource.kind for resource in boot.resources] == ["workspace", "graph"]
            boot.rollback(mark)
            assert reference() is None
        engine.shutdown.close()


def test_a_barrier_waits_only_for_its_ranks_and_only_within_the_transaction(run):
    @run(3)
    def _(me):
        engine, pair = start(me), dist.new_group([0, 1])
        assert not engine.votes.barrier("a barrier")
        if me.rank < 2:
            with engine.boots.transaction("pair", pair, pair):
                assert not engine.votes.barrier("a barrier", [0, 1, 2])
        with engine.boots.transaction("boot", me.group, me.group):
            assert engine.votes.barrier("a barrier", [1, 0] if me.rank < 2 else [2])
        engine.shutdown.close()


def test_a_scope_that_ends_in_a_collective_is_left_without_it_once_a_rank_has_failed(run):
    @run(2)
    def _(me):
        engine, custom, traded = start(me), SimpleNamespace(disabled=False), []

        @contextlib.contextmanager
        def scope(custom):
            try:
                yield
            finally:
                traded.append(not custom.disabled)

        def capture(fails=False):
            with (
                engine.boots.transaction("boot", me.group, me.group),
                custom_all_reduce_capture(engine, scope, custom),
            ):
                if fails and me.rank == 1:
                    raise KeyError

        capture()
        with pytest.raises(KeyError if me.rank else CaptureAborted):
            capture(fails=True)
        capture()
        assert (traded, custom.disabled) == ([True, False, False], False)
        engine.shutdown.close()


def test_no_rank_recovers_if_one_could_not_roll_back(run):
    @run(2)
    def _(me):
        engine = start(me)
        assert not engine.votes.is_unanimous("a question", me.group, me.rank == 0)
        assert engine.votes.is_unanimous("a question", me.group, True)
        with (
            pytest.raises(KeyError),
            inject("release.graphs", rank=1),
            engine.boots.transaction("recapture", me.group, me.group),
        ):
            with current_session().capture("decode"):
                pass
            raise KeyError
        with pytest.raises(GraphlifeError if me.rank else CaptureAborted, match="Restart the eng"):
            engine.votes.recover(me.group, None)
        engine.shutdown.close()


@pytest.mark.parametrize("audit", ["on", "off"])
def test_only_the_audit_can_vouch_for_old_graphs(run, audit):
    @run(env={"GRAPHLIFE_AUDIT": audit})
    def _(me):
        engine, buffers = start(me), [torch.ones(8)]
        with engine.boots.transaction("boot", me.group, me.group):
            old = current_session()
            with old.capture("decode"):
                buffers[0].add_(1)
        assert graphs_are_valid(old) == (audit == "on")
        buffers[0] = torch.ones(8)
        assert not graphs_are_valid(old)
        engine.shutdown.close()


def test_what_the_kernels_cannot_take_is_left_to_the_engine(run):
    @run(2)
    def _(me):
        features = FeatureSet("an engine", True, ["all-reduce", "DCP"])
        group = SimpleNamespace(world_size=2, ranks=[0, 1], device_group=me.group)
        engine = start(me, features=features)
        dispatch = engine.dispatch
        dispatch.enable(
            {"an obstacle": False},
            lambda: dispatch.enable_all_reduce(group, "ours"),
            lambda: dispatch.enable_dcp(group, "ours", group, 4, [(2, 20, 20)]),
        )
        assert features.off == {"DCP": "a head is not a multiple of 16 bytes"}
        assert torch.equal(dispatch.all_reduce("ours", part(me)), total(me))
        assert dispatch.all_reduce("another group's", part(me)) is None
        for x in (part(me, 1 << 20), part(me).long(), part(me).to(torch.float8_e4m3fn)):
            assert dispatch.all_reduce("ours", x) is None
        assert dispatch.all_gather("ours", torch.ones(1, 2, 20).half(), 1) is None
        engine.shutdown.close()


@pytest.mark.parametrize(
    ("has_custom", "given", "kib"), [(False, None, 1024), (True, None, 256), (True, 1 << 19, 512)]
)
def test_a_cutoff_against_nccl_takes_no_large_call_from_a_custom_all_reduce(
    run, has_custom, given, kib
):
    @run(2)
    def _(me):
        features = FeatureSet("an engine", True, ["all-reduce"])
        group = SimpleNamespace(world_size=2, ranks=[0, 1], device_group=me.group)
        engine, theirs = start(me, features=features), torch.nn.Module()
        engine.dispatch.max_bytes, theirs.ca_comm = given, SimpleNamespace(disabled=not has_custom)
        with calibration.override({Operation.ALL_REDUCE: always(Schedule.PUSH, 1 << 20)}, "gloo"):
            assert engine.dispatch.enable_all_reduce(group, theirs) is None
        assert features.details["all-reduce"] == f"2 ranks, up to {kib} KiB"
        engine.shutdown.close()


def test_data_parallel_engines_fail_together_and_sleep_apart(run):
    @run(2)
    def _(me):
        engine, stage = start(me), group_of_its_own(me)

        def boot(fails):
            with engine.boots.transaction("boot", me.group, stage, stages_sleep_apart=True):
                with current_session().capture("decode") as graph:
                    pass
                if fails and me.rank == 1:
                    raise KeyError
            return graph

        with pytest.raises(KeyError if me.rank else CaptureAborted):
            boot(fails=True)
        graph = boot(fails=False)
        if me.rank == 0:
            engine.sleep.pause(["cache"])
            with pytest.raises(StaleGraph, match="suspended"):
                graph.replay()
            engine.sleep.wake(None)
        graph.replay()
        dist.barrier()
        if me.rank == 1:
            engine.sleep.pause(["cache"])
        engine.shutdown.close()
        assert live_resources() == []


def test_the_engines_communicators_are_in_the_ledger_also_if_the_capture_makes_them(run):
    @run()
    def _(me):
        holder, others = SimpleNamespace(ca_comm=None, all2all_manager=SimpleNamespace()), []
        theirs = EngineCommunicators(lambda: [("ep", holder)], print, lambda: others)
        engine = start(me, communicators=theirs)
        with engine.boots.transaction("boot", me.group, me.group):
            others += [("fused", workspace := object()), ("the same again", workspace)]
        assert [resource.name for resource in live_resources()] == ["ep/SimpleNamespace", "fused"]
        engine.shutdown.close()


def test_a_graph_that_the_engine_launches_itself_keeps_its_checks(run):
    @run()
    def _(me):
        engine = start(me)
        with engine.boots.transaction("boot", me.group, me.group):
            with current_session().capture("decode"):
                pass
            check = functools.partial(last_graph_launcher(), list)
        check()
        engine.sleep.pause(["cache"])
        with pytest.raises(StaleGraph, match=r"'decode'.*suspended"):
            check()
        engine.sleep.wake(None)
        check()
        engine.shutdown.close()
        with pytest.raises(StaleGraph, match="closed"):
            check()


def test_a_boot_says_what_it_has_captured_and_warns_if_our_kernels_got_no_call(run):
    @run(2)
    def _(me):
        features = FeatureSet("an engine", True, ["capture", "all-reduce"])
        group = SimpleNamespace(world_size=2, ranks=[0, 1], device_group=me.group)
        engine = start(me, features=features)
        dispatch, logger, said = engine.dispatch, logging.getLogger("engine"), []
        logger.setLevel(logging.INFO)
        logger.addFilter(lambda record: said.append((record.levelname, record.getMessage())))
        dispatch.enable_all_reduce(group, "ours")
        engine.log_boot(logger)
        boot_each(me, engine, ["boot"])
        engine.log_boot(logger)
        dispatch.all_reduce("ours", part(me))
        engine.log_boot(logger)
        held = f"graphlife holds 1 graphs (1 in boot/manager) on rank {me.rank}"
        took = "; in the boot its kernels took {} all-reduces".format
        assert said == [
            ("WARNING", f"graphlife holds no graph on rank {me.rank}{took(0)}"),
            ("WARNING", held + took(0)),
            ("INFO", held + took(1)),
        ]
        engine.shutdown.close()


def test_an_unknown_back_end_is_named_and_stops_a_strict_boot(run):
    @run()
    def _(me):
        def make(store, rank, size, timeout):
            return dist.ProcessGroupGloo(store, rank, size, timeout)

        found = FeatureSet("an engine", False, ["capture"])
        found.check_backends()
        assert found.unknown == {}
        dist.Backend.register_backend("homemade", make, devices=["cuda"])
        dist.new_group(backend="cuda:homemade")
        found.check_backends()
        assert list(found.unknown) == ["the process-group back end 'homemade'"]
        with pytest.raises(GraphlifeError, match="does not know the process-group back end 'homem"):
            FeatureSet("an engine", True, []).check_backends()


@pytest.mark.parametrize("victim", [0, 2], ids=["the store's host", "another rank"])
def test_a_closing_engine_does_not_wait_for_a_rank_that_has_died(run, tmp_path, victim):
    @run(3, may_die=[victim], leaks=True, env={"GRAPHLIFE_LOG_DIR": str(tmp_path)})
    def _(me):
        holder = SimpleNamespace(pynccl_comm=SimpleNamespace(available=True))
        theirs = EngineCommunicators(
            lambda: [("tp", holder)], lambda _: (tmp_path / "aborted").touch()
        )
        engine = start(me, 3600, communicators=theirs)
        engine.shutdown.exchange_pids(me.group)
        engine.dispatch.adopt(reduce := communicator(me))
        with (
            engine.boots.transaction("boot", me.group, me.group),
            current_session().capture("decode"),
        ):
            reduce.all_reduce(part(me))
        (tmp_path / f"{me.rank}.booted").touch()
        if me.rank == victim:
            for rank in range(3):
                wait_for(tmp_path / f"{rank}.booted")
            os.kill(os.getpid(), signal.SIGKILL)
        while not processes.has_ended(*engine.shutdown._peers[victim]):
            time.sleep(0.05)
        engine.shutdown.close(timeout=3600)
        assert {resource.kind for resource in live_resources()} == {"channel"}
        assert holder.pynccl_comm is None
        wait_for(tmp_path / "aborted")

    log = {event["event"]: event for event in read_events(tmp_path, 1)}
    assert victim in log["adapter.closing"]["ended"]
    assert f"{victim} died" in log["adapter.unreleased"]["message"] and "resource.kept" not in log


def test_a_process_that_cannot_be_seen_does_not_count_as_ended():
    namespace, pid = processes.this_process()
    child = subprocess.Popen(["true"])
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert processes.has_ended(namespace, child.pid) and not processes.has_ended(namespace, pid)
    child.wait()
    assert processes.has_ended(namespace, child.pid) and not processes.has_ended(
        "another host", child.pid
    )

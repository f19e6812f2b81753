"""The monitor names the rank and the graph behind a stall, once, and stops nothing."""

import contextlib
import ctypes
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureSession
from graphlife.core import processes
from graphlife.core.capture import naming
from graphlife.monitor.monitor import monitor
from graphlife.monitor.record import Progress
from tests.support.helpers import (
    backend_for,
    capture_in,
    python,
    refused,
    session,
    stopped,
    synchronize,
    wait_for,
)
from tests.support.monitoring import (
    STALL,
    alarms,
    all_events,
    await_event,
    record_of,
    report,
    slow_kernel,
    until,
    watched,
)
from tests.support.runners import rows, running, summing

DECODE = "graph 'decode/4' of 'boot/target'"


@contextlib.contextmanager
def serving(me, by):
    """Yields a target's graph with a sum and a draft's without, after three replays of each."""
    x = torch.ones(64, device=me.device)
    with summing(me, by) as add_up:
        add_up(x)
        with session(me) as boot:
            with session(me, "target") as target, target.capture("decode/4") as decode:
                total = add_up(x)
            with session(me, "draft") as draft, draft.capture("decode/8") as guess:
                x.mul(2)
        for _ in range(3):
            decode.replay()
            guess.replay()
        synchronize(me)
        yield decode, guess
        synchronize(me)
        assert total.eq(me.world_size).all()
        boot.close()


def pids(me):
    found = [None] * me.world_size
    dist.all_gather_object(found, os.getpid())
    return found


def only_stall(folder, rank=0):
    """Returns the one diagnosis, which has come in time after that rank's last launch before it."""
    (stall,) = all_events(folder, "stall.found")
    launches = record_of(folder, rank).launches()
    began = max(each.time for each in launches if each.time < stall["time"])
    assert stall["time"] - began < STALL + 5
    return stall


@pytest.mark.parametrize("by", ["graphlife", "torch"])
@pytest.mark.parametrize("cause", ["behind", "other_graph"])
def test_a_rank_that_is_behind_or_in_another_graph(run, device, tmp_path, by, cause):
    @run(3, backend=backend_for(device), env=watched(tmp_path))
    def _(me):
        with serving(me, by) as (decode, guess):
            if me.rank == 1:
                if cause == "other_graph":
                    guess.replay()
                await_event(tmp_path, "stall.found")
            decode.replay()
            synchronize(me)
            await_event(tmp_path, "stall.ended")

    stall, draft = only_stall(tmp_path), "graph 'decode/8' of 'boot/draft', replay"
    assert (stall["cause"], stall["culprit"]) == (cause, 1)
    assert f"ranks 0 and 2 wait in {DECODE}, replay 4" in stall["message"]
    assert f"rank 1 last launched {draft} {3 + (cause == 'other_graph')}" in stall["message"]
    found = report(tmp_path, status=0)
    assert [each["event"] for each in found["warnings"]] == ["stall.found"]
    assert "Then the ranks have gone on" in found["warnings"][0]["text"]


@pytest.mark.parametrize("is_waiting", [True, False], ids=["in a graph", "idle"])
def test_a_stopped_rank(run, device, tmp_path, is_waiting):
    @run(2, backend=backend_for(device), env=watched(tmp_path))
    def _(me):
        def hold(pid):
            with stopped(pid):
                (tmp_path / "stopped").touch()
                await_event(tmp_path, "stall.found")

        victim = pids(me)[0]  # which hosts the store
        with serving(me, "torch") as (decode, _):
            if me.rank == 1:
                wait_for(tmp_path / "idle")
                threading.Thread(target=hold, args=[victim]).start()
                wait_for(tmp_path / "stopped")
            else:
                (tmp_path / "idle").touch()
            if me.rank == 0 or not is_waiting:
                await_event(tmp_path, "stall.found")
            decode.replay()

    stall = only_stall(tmp_path, 1)
    assert (stall["cause"], stall["culprit"], stall["rank"]) == ("stopped", 0, 1)
    assert stall["message"].startswith("rank 0 is stopped by a signal: rank")
    assert (f"rank 1 waits in {DECODE}, replay 4" in stall["message"]) == is_waiting


def test_a_killed_rank_is_named_first_in_the_report(run, tmp_path):
    @run(3, env=watched(tmp_path), may_die=range(3))
    def _(me):
        def leave():
            await_event(tmp_path, "stall.found")
            time.sleep(1)
            os._exit(0)

        with serving(me, "graphlife") as (decode, _):
            dist.barrier()
            if me.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            threading.Thread(target=leave).start()
            decode.replay()
            time.sleep(60)

    assert only_stall(tmp_path)["cause"] == "dead"
    found = report(tmp_path, status=1)
    first, victim = found["problems"][0], found["serving"][1]
    assert (first["kind"], first["rank"], victim["ending"]) == ("died", 1, "cut")
    last = "rank 1 last launched graph 'decode/8' of 'boot/draft', replay 3"
    assert first["text"].startswith(f"rank 1 has died: {last}; ranks 0 and 2 wait in {DECODE}")


@pytest.mark.parametrize("slow", [{1}, {0, 1}], ids=["on one rank", "on all"])
def test_a_kernel_that_does_not_end(run, tmp_path, style, slow):
    @run(2, env=watched(tmp_path))
    def _(me):
        work = slow_kernel(me, (STALL + 4) * (me.rank in slow))
        with session(me) as boot:
            graph, _ = capture_in(boot, style, "foreign/0", work)
        graph.replay()
        synchronize(me)
        dist.barrier()
        boot.close()

    stall = only_stall(tmp_path, 1)
    assert (stall["cause"], stall["culprit"]) == ("kernel", 1 if slow == {1} else None)
    assert (stall["session"], stall["graph"]) == ("boot", "foreign/0")
    assert [each["event"] for each in report(tmp_path, status=0)["warnings"]] == ["stall.found"]


@pytest.mark.parametrize("closer", [0, 1], ids=["the rank that waits", "its peer"])
def test_a_kernel_that_ends_during_a_shutdown_has_not_gone_on(run, tmp_path, closer):
    """A shutdown aborts NCCL, which ends its kernels."""

    @run(2, env=watched(tmp_path))
    def _(me):
        work = slow_kernel(me, (STALL + 5) * (me.rank == 0))
        with session(me) as boot, boot.capture("slow") as graph:
            work()
        threading.Thread(target=graph.replay).start()
        await_event(tmp_path, "stall.found")
        with monitor().closing() if me.rank == closer else contextlib.nullcontext():
            until(lambda: record_of(tmp_path).launches()[-1].progress == Progress.FINISHED)
            time.sleep(1)
        boot.close()

    assert [each["event"] for each in alarms(tmp_path)] == ["stall.found"]
    assert report(tmp_path, status=1)["verdict"].startswith("a kernel does not end on rank 0")


def test_a_stall_that_has_ended_does_not_hide_the_next(run, tmp_path):
    @run(2, env=watched(tmp_path), may_die=range(2))
    def _(me):
        victim = pids(me)[1]
        with serving(me, "graphlife"):
            time.sleep(60 * me.rank)
            with stopped(victim):
                await_event(tmp_path, "stall.found")
            await_event(tmp_path, "stall.ended")
            os.kill(victim, signal.SIGSTOP)
            until(lambda: all_events(tmp_path, "stall.found")[1:])
            os.kill(victim, signal.SIGKILL)
            os._exit(0)

    assert report(tmp_path, status=1)["verdict"].startswith("rank 1 is stopped by a signal")


def test_a_host_that_stays_between_two_pieces_is_not_taken_for_a_kernel(run, tmp_path, style):
    @run(env=watched(tmp_path))
    def _(me):
        x = rows(me)
        with session(me) as boot, naming("piecewise/8"):
            first, last = (capture_in(boot, style, f"piecewise/8{n}", x.neg)[0] for n in ("", "#2"))
        first.replay()
        await_event(tmp_path, "stall.found")
        last.replay()
        synchronize(me)
        boot.close()

    stall = only_stall(tmp_path)
    assert stall["cause"] == "step" and "is still launching graph 'piecewise/8'" in stall["message"]


def test_a_peer_reports_for_a_rank_whose_monitor_cannot_run(run, tmp_path):
    @run(2, env=watched(tmp_path))
    def _(me):
        with serving(me, "graphlife") as (decode, _):
            if me.rank == 0:
                await_event(tmp_path, "stall.found")
            else:

                def hold_the_gil():
                    time.sleep(0.5)
                    ctypes.PyDLL(None).sleep(STALL + 3)

                threading.Thread(target=hold_the_gil).start()
            decode.replay()

    stall = only_stall(tmp_path, 1)
    assert (stall["rank"], stall["cause"], stall["culprit"]) == (0, "behind", 0)


@pytest.mark.parametrize("fault", ["behind", "stopped"])
def test_ranks_on_other_hosts_are_reached_through_the_store(run, tmp_path, fault):
    @run(3, env=watched(tmp_path))
    def _(me):
        def hold(pid):
            with stopped(pid):
                await_event(tmp_path, "stall.found")

        mock.patch.object(processes, "_namespace", lambda pid: f"host {me.rank}").start()
        victim = pids(me)[2]
        with serving(me, "graphlife") as (decode, _):
            time.sleep(1)
            if me.rank == 2:
                await_event(tmp_path, "stall.found")
            elif me.rank == 0 and fault == "stopped":
                threading.Thread(target=hold, args=[victim]).start()
            decode.replay()

    stall = only_stall(tmp_path)
    assert (stall["cause"], stall["culprit"]) == (fault, 2)
    assert f"ranks 0 and 1 wait in {DECODE}, replay 4" in stall["message"]
    assert "rank 2 last launched graph 'decode/8' of 'boot/draft', replay 3" in stall["message"]


def test_busy_idle_and_sleeping_ranks_raise_no_alarm_and_one_may_leave_first(run, tmp_path):
    @run(2, env=watched(tmp_path) | {"GRAPHLIFE_STALL": "1"})
    def _(me):
        x, slow = rows(me), slow_kernel(me, 0.1)
        with session(me) as boot, boot.capture("slow") as graph:
            slow()
            x.add_(1)
        for _ in range(25):  # on a GPU, the last waits far longer than a stall
            graph.replay()
        synchronize(me)
        time.sleep(2)
        boot.suspend()
        time.sleep(2)
        boot.resume()
        time.sleep(2 * me.rank)
        boot.close()

    assert alarms(tmp_path) == []
    found = report(tmp_path, status=0)
    assert [(each["ending"], each["replays"]) for each in found["serving"]] == [("closed", 25)] * 2


LEAVING = """
import multiprocessing, sys, time, torch, torch.distributed as dist, graphlife

def main(rank):
    global boot
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    x = torch.ones(4)
    with graphlife.CaptureSession("boot", group=dist.group.WORLD, device="cpu") as boot:
        boot.runner("step", torch.neg, x)()
    time.sleep(7 * rank)

for rank in range(2):
    multiprocessing.get_context("fork").Process(target=main, args=[rank]).start()
"""


def test_a_rank_that_exits_without_closing_has_not_died(tmp_path):
    python("-c", LEAVING, tmp_path, env=watched(tmp_path) | {"GLOO_SOCKET_IFNAME": "lo"})
    assert alarms(tmp_path) == []
    assert [each["ending"] for each in report(tmp_path, status=0)["serving"]] == ["exited"] * 2


def test_an_eager_step_that_keeps_the_host_busy_is_no_stall(run, tmp_path):
    @run(env=watched(tmp_path) | {"GRAPHLIFE_STALL": "1"})
    def _(me):
        def step(x):
            time.sleep(3 * (len(x) == 8))  # as a compiler would
            return x * 2

        with running(me, step, rows(me), sizes=[2]) as decode:
            decode(8)

    assert alarms(tmp_path) == []


def test_the_monitor_ends_with_the_last_session(run):
    @run()
    def _(me):
        threads = threading.active_count()
        with running(me, torch.neg, rows(me)):
            assert threading.active_count() > threads
        until(lambda: threading.active_count() == threads)


@pytest.mark.parametrize("value", ["soon", "0", "0.5", "-3", "1e9"])
def test_a_bad_stall_is_refused(monkeypatch, value):
    monkeypatch.setenv("GRAPHLIFE_STALL", value)
    with refused(f"GRAPHLIFE_STALL is '{value}'. It accepts"), CaptureSession("boot", device="cpu"):
        pass

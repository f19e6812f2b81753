"""Suspending and resuming are decisions of all ranks. test_memory_saver.py pauses memory too."""

import contextlib
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, CaptureSession, StaleGraph
from graphlife.sleep.suspension import Suspension
from graphlife.testing import InjectedFault, inject
from tests.support.helpers import (
    SHORT,
    SLACK,
    capture_in,
    communicator,
    ctrl_c,
    part,
    refused,
    session,
    total,
    wait_for,
)


def boot_two(me, reduce, style="own", **options):
    """A committed session, its two nested ones, and for each a check that its graph replays."""
    x, nested, checks = part(me), [], []
    with session(me, **options) as boot:
        for name in ("target", "draft"):
            with CaptureSession(name) as owner:
                graph, out = capture_in(owner, style, "decode", lambda: reduce.all_reduce(x))

            def check(graph=graph, out=out):
                out.zero_()
                graph.replay()
                assert torch.equal(out, total(me))

            nested.append(owner)
            checks.append(check)
    return boot, nested, checks


def after_a_missed_call(me):
    """A committed session, whose suspension rank 0 has given up without rank 1."""
    with session(me, timeout=SHORT) as boot:
        pass
    if me.rank == 0:
        with pytest.raises(CaptureAborted, match="rank 1 did not reach"):
            boot.suspend()
    dist.barrier()
    return boot


def assert_refused(check):
    with pytest.raises(StaleGraph, match=r"it is suspended.*call resume\(\)"):
        check()


def test_graphs_refuse_to_replay_from_suspend_to_resume(run, style):
    @run(2)
    def _(me):
        reduce = communicator(me)
        boot, nested, checks = boot_two(me, reduce, style)
        resources = boot.resources
        for _ in range(3):
            boot.suspend()
            boot.suspend()
            assert {owner.state for owner in (boot, *nested)} == {"suspended"}
            for check in checks:
                assert_refused(check)
            assert torch.equal(reduce.all_reduce(part(me)), total(me))
            boot.resume()
            boot.resume()
            assert {owner.state for owner in (boot, *nested)} == {"committed"}
            for check in checks:
                check()
        assert boot.resources == resources
        boot.close()
        reduce.close()


def test_a_nested_session_sleeps_alone_or_with_the_one_around_it(run):
    @run(2)
    def _(me):
        boot, (target, draft), (check_target, check_draft) = boot_two(me, communicator(me))
        draft.suspend()
        assert (boot.state, target.state, draft.state) == ("committed", "committed", "suspended")
        check_target()
        assert_refused(check_draft)
        boot.suspend()
        with refused("while 'boot' around it is suspended"):
            draft.resume()
        target.close()
        boot.resume()
        assert (boot.state, target.state, draft.state) == ("committed", "closed", "committed")
        check_draft()
        with pytest.raises(StaleGraph, match="rolled back or closed"):
            check_target()
        boot.suspend()
        boot.close()
        assert draft.state == "closed"


@pytest.mark.parametrize("step", ["suspend", "resume"])
def test_a_failure_on_one_rank_changes_none(run, step):
    @run(3)
    def _(me):
        boot, _, (check, _) = boot_two(me, communicator(me))
        if step == "resume":
            boot.suspend()
        before = boot.state
        expected = InjectedFault if me.rank == 1 else CaptureAborted
        with inject(step, rank=1), pytest.raises(expected, match=f"injected at {step} on rank 1"):
            getattr(boot, step)()
        assert boot.state == before
        check() if step == "suspend" else assert_refused(check)
        boot.suspend()
        boot.resume()
        check()
        boot.close()


@pytest.mark.parametrize("step", ["suspend", "resume"])
def test_a_rank_that_misses_a_call_is_named_and_joins_the_next(run, step, tmp_path):
    @run(2)
    def _(me):
        boot, _, (check, _) = boot_two(me, communicator(me), timeout=SHORT)
        if step == "resume":
            boot.suspend()
        before, began = boot.state, time.monotonic()
        if me.rank == 0:
            with pytest.raises(CaptureAborted, match="suspended: rank 1 did not reach") as raised:
                getattr(boot, step)()
            assert (raised.value.rank, boot.state) == (1, before)
            assert time.monotonic() - began < SHORT + SLACK
            (tmp_path / "given up").touch()
        wait_for(tmp_path / "given up")
        getattr(boot, step)()
        assert boot.state != before
        boot.resume()
        check()
        boot.close()


@pytest.mark.cpu
def test_a_rank_that_missed_a_call_can_refuse_the_next(run):
    @run(2)
    def _(me):
        boot = after_a_missed_call(me)
        time.sleep(0.5 if me.rank == 0 else 0)
        with inject("suspend", rank=1), pytest.raises(RuntimeError, match="injected at suspend"):
            boot.suspend()
        boot.suspend()


@pytest.mark.cpu
@pytest.mark.parametrize("refuses", [False, True])
def test_ranks_that_are_late_own_up_and_do_not_spoil_the_next_call(run, refuses):
    @run(3)
    def _(me):
        with session(me, timeout=1) as boot:
            pass

        def be_late():
            dist.barrier()
            if refuses and me.rank == 1:
                raise InjectedFault("too late")

        with inject("suspend", be_late, rank=me.rank or 1), pytest.raises(RuntimeError) as raised:
            boot.suspend()
        if me.rank == 0:
            dist.barrier()
            assert "rank 1, rank 2 did not reach" in str(raised.value)
        elif not (refuses and me.rank == 1):
            assert raised.value.rank is None and f"rank {me.rank} had missed" in str(raised.value)
        dist.barrier()
        boot.suspend()


@pytest.mark.cpu
def test_ctrl_c_does_not_wait_for_the_call_after_a_missed_one(run):
    @run(2)
    def _(me):
        boot = after_a_missed_call(me)
        if me.rank == 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            began = time.monotonic()
            with inject("suspend", ctrl_c), pytest.raises(KeyboardInterrupt):
                boot.suspend()
            assert time.monotonic() - began < SLACK
        dist.barrier()


@pytest.mark.cpu
def test_a_rank_that_is_late_within_a_resumption_does_not_spoil_the_next(run):
    @run(2)
    def _(me):
        with session(me, timeout=SHORT) as boot:
            pass
        boot.suspend()
        with (
            inject("resume.register", dist.barrier, rank=1),
            pytest.raises(CaptureAborted, match="suspended: rank 1 did not reach the end"),
        ):
            boot.resume()
        if me.rank == 0:
            dist.barrier()
        boot.resume()


@pytest.mark.cpu
def test_a_subgroup_sleeps_whatever_call_of_the_whole_group_it_has_missed(run):
    @run(3, timeout=60)
    def _(me):
        pair = dist.new_group([1, 2])
        with session(me, timeout=1) as boot:
            if me.rank:
                with CaptureSession("pair", group=pair, timeout=SHORT) as nested:
                    pass
        if me.rank == 0:
            with pytest.raises(CaptureAborted, match="rank 1, rank 2 did not reach"):
                boot.suspend()
        dist.barrier()
        if me.rank == 1:
            with pytest.raises(CaptureAborted, match="suspended: rank 2 did not reach"):
                nested.suspend()
        dist.barrier()
        if me.rank:
            nested.suspend()
        dist.barrier()


@pytest.mark.cpu
def test_an_error_after_the_last_vote_leaves_all_ranks_resumed(run):
    @run(2)
    def _(me):
        boot, nested, checks = boot_two(me, communicator(me))
        for owner in nested:
            owner.suspend()
        with contextlib.ExitStack() as failing:
            if me.rank == 1:
                memory = mock.Mock(restore=list, end=mock.Mock(side_effect=MemoryError))
                nested[0]._scope.attached[Suspension].memory.append(memory)
                failing.enter_context(pytest.raises(MemoryError))
            boot.resume()
        for check in checks:
            check()
        assert {owner.state for owner in nested} == {"committed"}
        boot.close()


def test_all_ranks_resume_what_a_subgroup_has_suspended(run):
    @run(3)
    def _(me):
        pair = dist.new_group([0, 1])
        with session(me) as boot:
            if me.rank < 2:
                with CaptureSession("pair", group=pair) as nested:
                    pass
        if me.rank < 2:
            nested.suspend()
        boot.resume()
        assert me.rank == 2 or nested.state == "committed"


def test_only_a_committed_session_can_be_suspended():
    boot = CaptureSession("boot", device="cpu")
    with refused("is not open"):
        boot.suspend()
    with boot:
        with CaptureSession("target") as target:
            pass
        for call in (boot.suspend, boot.resume, target.suspend):
            with refused("while 'boot' is open"):
                call()
    other = CaptureSession("other", device="cpu", disposable=True)
    with other, other.capture("decode"), refused("while graph 'decode' is being captured"):
        boot.suspend()
    boot.close()
    for call in (boot.suspend, boot.resume):
        with refused("it is closed"):
            call()

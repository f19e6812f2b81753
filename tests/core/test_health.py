"""A fault in the last replay is reported, though no later call is left to raise it."""

import contextlib
import functools

import pytest

from graphlife import CaptureAborted, CaptureSession, ChannelBroken, live_resources, shutdown
from graphlife.core.ledger import live_entries
from tests.support.helpers import communicator, kinds, part, session, synchronize, wait_for


def replay_alone(me, graph):
    """Leave the channel as a GPU does, whose replay returns before its kernel gives up."""
    if me.device.type == "cuda":
        graph.replay()
        return
    with pytest.raises(ChannelBroken):
        graph.replay()
    for entry in live_entries():
        entry.has_raised = False


def boot_with_a_sum(me):
    reduce, x = communicator(me, timeout=1), part(me)
    with (
        session(me, audit="off") as boot,
        CaptureSession("target") as target,
        target.capture("step") as graph,
    ):
        y = reduce.all_reduce(x)
    y.input = x
    return boot, graph, y


@pytest.mark.parametrize("ending", ["close", "shutdown"])
def test_verify_and_the_end_report_a_last_replay_that_a_peer_missed(run, ending, tmp_path):
    @run(2)
    def _(me):
        boot, graph, y = boot_with_a_sum(me)
        end = boot.close if ending == "close" else functools.partial(shutdown, destroy_groups=False)
        assert boot.verify() == []
        if me.rank == 0:
            replay_alone(me, graph)
            (found,) = boot.verify()
            assert (found.kind, found.owner, found.buffer) == (
                "broken",
                "boot/target",
                "all_reduce#0",
            )
            assert "rank 1" in found.message and boot.verify() == [found] and y.isnan().all()
            (tmp_path / "verified").touch()
            with pytest.raises(ChannelBroken, match="rank 1") as raised:
                end()
            assert raised.value.rank == 1
        else:
            wait_for(tmp_path / "verified")
            end()
        assert (boot.state, live_resources()) == ("closed", [])
        end()


def test_close_waits_for_the_last_replay_to_fail(run):
    @run(2)
    def _(me):
        boot, graph, _y = boot_with_a_sum(me)
        if me.rank == 0:
            replay_alone(me, graph)
        with contextlib.nullcontext() if me.rank else pytest.raises(ChannelBroken, match="rank 1"):
            boot.close()
        assert boot.state == "closed"


def test_close_does_not_raise_a_fault_again(run):
    @run(2)
    def _(me):
        boot, graph, _y = boot_with_a_sum(me)
        if me.rank == 0:
            with pytest.raises(ChannelBroken):
                graph.replay()
                synchronize(me)
                graph.replay()
            assert kinds(boot.verify()) == ["broken"]
        boot.close()


def test_a_rollback_to_a_checkpoint_does_not_hide_a_fault(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me, timeout=1), part(me)
        with pytest.raises(CaptureAborted, match="rank 1"), session(me) as boot:
            mark = boot.checkpoint()
            with boot.capture("step") as graph:
                reduce.all_reduce(x)
            if me.rank == 0:
                replay_alone(me, graph)
            boot.rollback(mark)


def test_verify_does_not_spoil_a_capture(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with session(me) as boot, boot.capture("step"):
            reduce.all_reduce(x)
            assert boot.verify() == []
        boot.close()

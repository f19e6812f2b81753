"""Which memory the ranks share, and what they do when it does not work."""

import contextlib
import logging
import os

import pytest
import torch

from graphlife import CaptureAborted, ChannelBroken, configure_logging, live_resources
from graphlife.core.deadline import Deadline
from graphlife.devices.selection import resolve
from graphlife.testing import assert_no_leaks, usage
from tests.support.helpers import (
    SHORT,
    communicator,
    exchange,
    kinds,
    logged,
    part,
    scheduled,
    schedules,
    session,
    total,
)


class Faulty:
    """A transport whose first mapping is replaced by ``instead(real)``."""

    def __init__(self, me, name, instead):
        device = resolve(me.device, "the test")
        self._real, self._instead = device.transports[name], instead
        self.granularity, self.export = self._real.granularity, self._real.export
        device.transports = {**device.transports, name: self}

    def attach(self, handle):
        instead, self._instead = self._instead, None
        return instead(self._real) if instead else self._real.attach(handle)


def elsewhere(transport):
    """The mapping succeeds, but what is written to it reaches nobody."""
    return transport.export(transport.granularity, Deadline(60))


def refusal(transport):
    raise OSError("not today")


@contextlib.contextmanager
def warnings_logged():
    lines, logger = [], logging.getLogger("graphlife")
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    yield lines
    logger.removeHandler(handler)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(elsewhere, "writes between rank 0 and rank 2 are lost"), (refusal, "rank 2 cannot map it")],
)
def test_one_bad_pair_moves_all_ranks_to_host_memory(run, tmp_path, fault, cause):
    @run(3)
    def warned(me):
        configure_logging(tmp_path)
        if me.rank == 2:
            Faulty(me, "peer", fault)
        with warnings_logged() as lines, contextlib.closing(communicator(me)) as reduce:
            assert live_resources() == [] and reduce.route(part(me)).backend == "kernel"
            assert torch.equal(reduce.all_reduce(part(me)), total(me))
        return lines

    assert all(len(lines) == 1 and "uses host memory" in lines[0] for lines in warned)
    assert all(cause in lines[0] for lines in warned)
    assert logged(tmp_path, "communicator.opened")[0]["transport"] == "host"


def test_a_transport_that_was_asked_for_is_not_swapped_for_another(run):
    @run(2)
    def _(me):
        if me.rank == 1:
            Faulty(me, "peer", elsewhere)
        reduce = communicator(me, transport="peer")
        assert reduce.route(part(me)).reason.startswith("peer memory is unusable: writes between")
        assert torch.equal(reduce.all_reduce(part(me)), total(me))


@pytest.mark.parametrize("world_size", range(1, 9))
def test_warm_up_goes_on_without_any_transport(run, tmp_path, world_size):
    @run(world_size, timeout=300)
    def _(me):
        configure_logging(tmp_path)
        for make in (communicator, exchange):
            if me.rank == world_size - 1:
                Faulty(me, "peer", elsewhere), Faulty(me, "host", refusal)
            with warnings_logged() as lines, session(me) as boot:
                made = make(me)
                made.warmup(), made.warmup()
            assert boot.state == "committed" and boot.resources == []
            assert len(lines) == (world_size > 1)  # a rank on its own is nothing to warn of

    reasons = [event["reason"] for event in logged(tmp_path, "route.fallback")]
    both = "are lost; host memory is unusable" if world_size > 1 else "2 to 8 ranks, not 1"
    assert len(reasons) == 2 and all(both in reason for reason in reasons)


def test_a_rank_that_dies_in_the_test_of_a_transport_is_named(run):
    @run(3, may_die=[2], leaks=True)
    def _(me):
        if me.rank == 2:
            Faulty(me, "peer", lambda transport: os._exit(1))
        with pytest.raises(ChannelBroken, match="rank 2 did not reach the writes in the test"):
            communicator(me, timeout=SHORT * 3)
        assert [resource.name for resource in live_resources()] == ["all_reduce#0/probe"]


def test_an_interrupted_test_of_a_transport_is_rolled_back(run):
    def interrupt(transport):
        raise SystemExit

    @run(2)
    def _(me):
        if me.rank:
            Faulty(me, "peer", interrupt)
        with pytest.raises(SystemExit if me.rank else CaptureAborted), session(me):
            communicator(me)


def test_host_channels_open_inside_a_capture_and_give_everything_back(run):
    @run(2)
    def _(me):
        def throw_away():
            with session(me, disposable=True) as boot:
                with boot.capture("step") as graph:
                    y = communicator(me, transport="host").all_reduce(x)
                graph.replay()
                assert torch.equal(y, total(me)) and boot.verify() == []
                assert kinds(boot.resources).count("channel") == 1
                del y

        x = part(me)
        throw_away()
        baseline = usage()
        for _ in range(5):
            throw_away()
        assert_no_leaks(baseline)


def test_a_channel_for_128_kib_at_8_ranks_takes_at_most_4_mib(run):
    @run(8, timeout=300)
    def _(me):
        for choice in [contextlib.nullcontext(), *map(scheduled, schedules(me))]:
            with choice, session(me, disposable=True) as boot:
                communicator(me, max_bytes=128 << 10).warmup()
                (channel,) = boot.resources
                assert channel.nbytes <= 4 << 20

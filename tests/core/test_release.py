"""Release is ordered, retryable and complete, also under Ctrl-C."""

import contextlib
import os
import random
import signal
import threading

import pytest
import torch

from graphlife import (
    CaptureAborted,
    CaptureSession,
    GraphlifeError,
    StaleGraph,
    configure_logging,
    current_session,
    live_resources,
)
from graphlife.testing import STEPS, assert_no_leaks, inject, usage
from tests.support.helpers import (
    communicator,
    ctrl_c,
    names,
    part,
    read_events,
    session,
    total,
    wait_for,
)

# A registration needs NCCL, so that step is tested in nccl/test_registrations.py.
PLAIN_STEPS = [step for step in STEPS if not step.startswith(("release.registrations", "shutdown"))]
RELEASE_STEPS = [step for step in PLAIN_STEPS if step.startswith("release.")]


def fill(me, reduce, undone):
    """A committed session with a nested owner, a channel, a graph and two undo callables."""
    x = part(me)
    with session(me) as boot:
        boot.defer("first", lambda: undone.append("first"))
        with CaptureSession("target") as target, target.capture("decode") as graph:
            reduce.all_reduce(x)
        boot.defer("last", lambda: undone.append("last"))
    return boot, graph


def test_graphs_go_first_then_channels_then_local_resources(run, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        fill(me, communicator(me), [])[0].close()

    released = [e["name"] for e in read_events(tmp_path, 1) if e["event"] == "resource.released"]
    probe, graph, pin, *rest = released
    assert probe == "all_reduce#0/probe"
    assert (graph, pin[:7], rest) == ("decode", "float32", ["all_reduce#0", "last", "first"])


def test_a_failed_step_holds_back_only_what_depends_on_it(run):
    everything = ["first", "all_reduce#0", "decode", "last"]
    left = {
        "release.wait": everything,
        "release.graphs": everything,
        "release.imports": ["all_reduce#0"],
        "release.agree": ["all_reduce#0"],
        "release.exports": ["all_reduce#0"],
        "release.local": ["last"],
    }
    assert list(left) == RELEASE_STEPS

    @run(2)
    def _(me):
        reduce = communicator(me)
        for step, expected in left.items():
            undone = []
            boot, graph = fill(me, reduce, undone)
            if me.rank == 1:
                with inject(step), pytest.raises(GraphlifeError, match=f"injected at {step}"):
                    boot.close()
                assert (boot.state, names(boot.resources)) == ("broken", expected)
                with pytest.raises(StaleGraph):
                    graph.replay()
            boot.close()
            assert (boot.state, sorted(undone)) == ("closed", ["first", "last"])


def test_trouble_in_a_rollback_is_a_note_on_the_first_error():
    attempts = []

    def flaky():
        attempts.append(1)
        if len(attempts) == 1:
            raise OSError("busy")

    with pytest.raises(KeyError) as raised, CaptureSession("boot", device="cpu") as boot:
        boot.defer("flaky", flaky)
        raise KeyError
    assert "deferred 'flaky' of 'boot': OSError: busy" in raised.value.__notes__[0]
    assert boot.state == "broken"
    boot.close()
    assert (boot.state, len(attempts)) == ("closed", 2)


def test_a_failed_rollback_to_a_checkpoint_rules_out_the_commit():
    with pytest.raises(CaptureAborted), CaptureSession("boot", device="cpu") as boot:
        mark = boot.checkpoint()
        boot.defer("undo", lambda: None)
        with inject("release.local"), pytest.raises(GraphlifeError, match="not fully released"):
            boot.rollback(mark)
    assert (boot.state, boot.resources) == ("rolled_back", [])


def test_an_undo_may_close_things(run):
    @run(2)
    def _(me):
        with session(me) as boot:
            reduce = communicator(me)
            with CaptureSession("target") as target:
                reduce.warmup()
            for close in (reduce.close, target.close, boot.close):
                boot.defer("close", close)
        boot.close()
        assert (boot.state, target.state) == ("closed", "closed")


def test_ctrl_c_at_any_step_leaves_one_decision_and_a_true_ledger(run):
    @run(2)
    def states(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        reduce, x, seen = communicator(me), part(me), {}
        for step in PLAIN_STEPS:
            undone, boot, raised = [], session(me), None
            try:
                with inject(step, ctrl_c, rank=1):
                    with boot:
                        boot.defer("undo", lambda undone=undone: undone.append(1))
                        with boot.capture("decode"):
                            reduce.all_reduce(x)
                        if step.startswith("size."):
                            boot.runner("uncapturable", lambda: x * x.sum().item(), on_error="skip")
                    if step.startswith(("suspend", "resume")):
                        boot.suspend()
                        boot.resume()
                    boot.close()
            except (KeyboardInterrupt, CaptureAborted) as error:
                raised = type(error)
            assert raised is KeyboardInterrupt or me.rank == 0, step
            seen[step] = "committed" if boot.state == "closed" else boot.state
            boot.close()
            assert live_resources() == [] and len(undone) <= 1, step
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        return seen

    assert states[0] == states[1]
    assert states[0]["channel.import"] == "rolled_back"


@pytest.mark.cpu
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_interrupts_end_the_wait_for_a_peer_and_call_the_vote_off(run, number, tmp_path):
    def interrupt_twice():
        for delay in (0.3, 0.5):
            threading.Timer(delay, os.kill, (os.getpid(), number)).start()

    @run(2, timeout=60)
    def _(me):
        signal.signal(number, signal.default_int_handler)
        if me.rank == 0:
            with pytest.raises(CaptureAborted, match="rank 1 was interrupted"), session(me):
                wait_for(tmp_path / "interrupted")
            return
        boot = session(me, timeout=600)
        with pytest.raises(KeyboardInterrupt), inject("vote", interrupt_twice), boot:
            pass
        (tmp_path / "interrupted").touch()
        assert boot.state == "rolled_back"


@pytest.mark.cpu
def test_a_second_ctrl_c_ends_an_undo_but_not_the_others(run):
    @run()
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        presses, undone = [ctrl_c, ctrl_c], []

        def stuck():
            while presses:
                presses.pop()()

        with session(me) as boot:
            boot.defer("other", lambda: undone.append(1))
            boot.defer("stuck", stuck)
        with pytest.raises(KeyboardInterrupt):
            boot.close()
        assert (boot.state, names(boot.resources), undone) == ("broken", ["stuck"], [1])
        boot.close()


@pytest.mark.cpu
def test_ctrl_c_at_random_moments_loses_nothing_and_frees_nothing_twice(run):
    @run()
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGALRM, lambda number, frame: ctrl_c())
        moments, x = random.Random(0), torch.ones(4)
        for _ in range(1500):
            undone, boot, recorded = [], session(me), False
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(2e-5, 6e-4))
                with boot:
                    boot.defer("undo", lambda undone=undone: undone.append(1))
                    recorded = True
                    with CaptureSession("inner") as inner:
                        inner.rollback(inner.checkpoint())
                boot.close()
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    x.add_(1)
                with CaptureSession("flush", device="cpu"):  # takes an interrupt still held
                    pass
            assert current_session() is None and boot.state not in ("open", "broken")
            boot.close()
            assert undone == [1] or (undone == [] and not recorded)


def throw_away(me, reduce, x, weight):
    with session(me, "profile", disposable=True) as probe:
        reduce.all_reduce(x @ weight)
        with probe.capture("decode") as graph:
            y = reduce.all_reduce(x @ weight)
        graph.replay()
        assert torch.equal(y, total(me, (8, 64)))
        del y


def test_throw_away_captures_give_everything_back(run):
    @run(2)
    def _(me):
        arguments = me, communicator(me), part(me, (8, 64)), torch.eye(64, device=me.device)
        throw_away(*arguments)
        baseline = usage()
        for _ in range(20):
            throw_away(*arguments)
        assert_no_leaks(baseline)


@pytest.mark.cuda
@pytest.mark.alone
def test_200_throw_away_captures_by_the_drivers_account(run):
    @run(2, timeout=300)
    def _(me):
        from graphlife.devices.cuda.driver import cu
        from graphlife.devices.cuda.transports import PeerBuffer

        addresses, construct = [], PeerBuffer.__init__

        def is_mapped(address):
            return cu.cuMemGetAddressRange(address)[0] == cu.CUresult.CUDA_SUCCESS

        def noting(region, index, address, *args, **kwargs):
            construct(region, index, address, *args, **kwargs)
            assert is_mapped(address)
            addresses.append(address)

        def free_bytes():
            torch.distributed.barrier()
            free = torch.cuda.mem_get_info()[0]
            torch.distributed.barrier()
            return free

        arguments = me, communicator(me), part(me, (8, 64)), torch.eye(64, device=me.device)
        throw_away(*arguments)
        baseline, free = usage(), free_bytes()
        PeerBuffer.__init__ = noting
        for _ in range(200):
            throw_away(*arguments)
        mapped = sum(map(is_mapped, addresses))
        now = usage()
        print(f"rank {me.rank}: {baseline.counts} -> {now.counts}, free {free} -> {free_bytes()}")
        assert (len(addresses), mapped) == (400, 0)
        assert (now, free_bytes()) == (baseline, free)

"""A runner that captures each size at its first use, or goes on without a size that fails."""

import contextlib
import gc
import json
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import graphlife
from graphlife import CaptureAborted, CaptureSession, GraphlifeError, StaleGraph, Workspace
from graphlife.core import sizes as policy
from graphlife.core.errors import DeviceLost
from graphlife.testing import InjectedFault, inject
from tests.support.helpers import (
    SHORT,
    backend_for,
    communicator,
    names,
    python,
    refused,
    session,
    wait_for,
)
from tests.support.runners import is_capturing, logged, rows, running, summing

SIZES = (2, 4, 8)


def run_out_of_memory(me):
    torch.empty(1 << 50, dtype=torch.uint8, device=me.device)


def is_warming_up():
    return graphlife.current_session() is not None and not is_capturing()


def report(folder, status=0):
    return json.loads(python("-m", "graphlife", "report", folder, "--json", status=status).stdout)


def test_a_size_is_captured_by_its_first_call_in_any_order(run, tmp_path):
    @run()
    def _(me):
        x, calls, events = rows(me, 16), [], logged(me, tmp_path)

        def step(x):
            calls.append((len(x), is_capturing()))
            return x * 2

        with session(me) as boot:
            decode = boot.runner("decode", step, x, sizes=SIZES, lazy=True)
        assert (calls, decode.sizes, len(boot.graphs)) == ([], (), 0)
        assert torch.equal(decode(1), x[:1] * 2)
        assert calls == [(2, False), (2, True), (1, False)] and decode.sizes == (2,)
        for n in (16, 0, 7, 8, 2, 1) * 3:
            x.add_(1)
            assert torch.equal(decode(n), x[:n] * 2)
        assert [*boot.graphs] == ["decode/2", "decode/8"] and boot.state == "committed"
        assert len({record.backend.pool for record in boot._scope.graphs.values()}) == 1
        assert {event["graph"] for event in events("graph.checked")} == {*boot.graphs}
        calls.clear()
        assert torch.equal(decode(8), x[:8] * 2) and calls == [] and boot.verify() == []
        boot.close()
        with pytest.raises(StaleGraph, match="rolled back or closed"):
            decode(3)

    found = report(tmp_path)
    assert found["missing"] == [{"owner": "boot", "graphs": ["decode/4"], "reason": ""}]
    assert found["ok"] and not found["warnings"]


def test_a_late_capture_leaves_state_inputs_and_random_numbers_as_one_step_does(run):
    @run()
    def _(me):
        def serve(lazy):
            x, count = rows(me), torch.zeros((), device=me.device)

            def step(x):
                count.add_(1)
                return x.add_(1) * count + torch.rand(3, device=x.device).sum()

            torch.manual_seed(0)
            with session(me) as boot:
                decode = boot.runner("decode", step, x, sizes=SIZES, state=[count], lazy=True)
            with contextlib.closing(boot):
                results = [(decode(n) if lazy else step(x[:n])).clone() for n in (4, 2, 8, 4, 2)]
            return [*results, x, count, torch.rand(1, device=me.device)]

        assert all(map(torch.equal, serve(True), serve(False)))


@pytest.mark.parametrize("check", ["on", "off"])
def test_a_result_that_only_happens_to_be_as_long_as_the_first_size_is_not_cut(run, check):
    @run()
    def _(me):
        x, options = rows(me), {"check": check}
        with running(me, lambda x: (x * 2, x[0]), x, sizes=SIZES, lazy=True, options=options) as go:
            for n in (4, 3, 3, 4):
                assert [len(each) for each in go(n)] == [n, 4]


def test_late_sizes_share_their_sessions_channel_and_workspace(run):
    @run(2)
    def _(me):
        x, scratch, reduce = rows(me), Workspace("scratch", device=me.device), communicator(me)

        def step(x):
            return reduce.all_reduce(scratch.get(x.shape, x.dtype).copy_(x))

        with session(me) as boot:
            owners = {}
            for name in ("target", "draft"):
                with CaptureSession(name) as owner:
                    owners[owner] = owner.runner("decode", step, x, sizes=SIZES, lazy=True)
        for n in (1, 3, 7, 2, 4, 8) * 2:
            for decode in owners.values():
                assert torch.equal(decode(n), x[:n] * 2)
        for owner in owners:
            assert len(owner.graphs) == 3
            assert [each.kind for each in owner.resources].count("channel") == 1
        assert boot.verify() == []
        for each in (boot, reduce, scratch):
            each.close()


def test_late_graphs_are_audited_and_sleep_like_the_rest(run):
    @run()
    def _(me):
        x, layer = rows(me), torch.nn.Linear(4, 4, device=me.device).requires_grad_(False)
        with session(me) as boot:
            decode = boot.runner("decode", layer, x, sizes=SIZES, lazy=True)
        decode(2)
        boot.suspend()
        for call in (lambda: decode(4), boot.graphs["decode/2"].replay):
            with pytest.raises(StaleGraph, match="suspended"):
                call()
        boot.resume()
        assert torch.allclose(decode(4), layer(x[:4])) and decode.sizes == (2, 4)
        layer.weight = torch.nn.Parameter(layer.weight * 2, requires_grad=False)
        with pytest.raises(StaleGraph, match="weight"):
            decode(4)
        for _ in range(2):  # the stale graphs do not stand in a new one's way
            assert torch.allclose(decode(8), layer(x))
        assert 8 in decode.sizes
        boot.close()


def test_nothing_is_captured_inside_another_session_or_after_a_rollback(run):
    @run()
    def _(me):
        x = rows(me)
        with session(me) as boot:
            decode = boot.runner("decode", torch.neg, x, sizes=SIZES, lazy=True)
            assert torch.equal(decode(2), -x[:2]) and decode.sizes == (2,)
            with refused("already has a graph 'decode/4'"), boot.capture("decode/4"):
                pass
            mark = boot.checkpoint()
            undone = boot.runner("other", torch.neg, x, lazy=True)
            boot.rollback(mark)
            boot.runner("other", torch.neg, x, lazy=True)
        with session(me, "second", disposable=True):
            assert torch.equal(decode(4), -x[:4]) and decode.sizes == (2,)
        with pytest.raises(StaleGraph, match="rolled back"):
            undone()
        boot.close()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("by", ["graphlife", "torch"])
@pytest.mark.parametrize("where", ["warm-up", "capture"])
def test_all_ranks_skip_the_size_for_which_one_has_no_memory(
    run, device, tmp_path, lazy, by, where
):
    """It runs out between two collectives, with a tensor of its own in the traceback."""

    @run(2, backend=backend_for(device))
    def _(me):
        x, events = rows(me), logged(me, tmp_path)
        scratch = Workspace("scratch", device=me.device)
        is_there = is_capturing if where == "capture" else is_warming_up

        def step(x):
            first = add(scratch.get(x.shape, x.dtype).copy_(x))
            if me.rank == 1 and len(x) == 4 and is_there():
                run_out_of_memory(me)
            return add(first)

        gc.disable()
        options = {"lazy": True} if lazy else {"on_error": "skip"}
        with summing(me, by) as add, contextlib.closing(scratch):
            with session(me) as boot:
                decode = boot.runner("decode", step, x, sizes=SIZES, **options)
            decode(8), decode(2)
            before = names(boot.resources)
            for n in (4, 3, 8, 1) * 3:
                assert torch.equal(decode(n), x[:n] * 4)
            assert decode.sizes == (2, 8) and names(boot.resources) == before
            assert [*boot.graphs] == ["decode/8", "decode/2"] and boot.verify() == []
            boot.close()
        (skipped,) = events("size.skipped")
        assert (skipped["graph"], skipped["culprit"], skipped["level"]) == (
            "decode/4",
            1,
            "warning",
        )
        assert not events("channel.broken")
        assert not any(event["leaked"] for event in events("rollback.measured"))

    found = report(tmp_path)
    ((missing,), (warning,)) = found["missing"], found["warnings"]
    assert found["ok"] and missing["graphs"] == ["decode/4"] and warning["ranks"] == [0, 1]
    assert missing["reason"].startswith("rank 1 failed with ")
    text = python("-m", "graphlife", "report", tmp_path).stdout
    assert "No graph: decode/4 of 'boot', since rank 1 failed with " in text


@pytest.mark.parametrize("has_room_at", [3, None])
def test_a_size_with_no_memory_is_tried_three_times_at_most(run, has_room_at):
    @run()
    def _(me):
        x, tries = rows(me), []

        def step(x):
            if is_warming_up():
                tries.append(use)
                if len(tries) != has_room_at:
                    run_out_of_memory(me)
            return -x

        first, second = policy.RETRY_AFTER
        with running(me, step, x, lazy=True) as decode:
            for use in range(3 * (first + second)):  # noqa: B007 - the step reads it
                assert torch.equal(decode(), -x)
            assert tries == [0, first, first + second]
            assert decode.sizes == ((8,) if has_room_at else ())


@pytest.mark.parametrize("step", ["size.begin", "channel.import", "capture.end", "vote"])
def test_another_late_failure_raises_on_all_ranks_once_and_serving_goes_on(run, tmp_path, step):
    @run(2)
    def _(me):
        x = rows(me)
        graphlife.configure_logging(tmp_path)
        with summing(me, "graphlife") as add, running(me, add, x, sizes=SIZES, lazy=True) as decode:
            with inject(step, rank=1), pytest.raises((InjectedFault, CaptureAborted)) as raised:
                decode(4)
            if me.rank == 0:
                assert (raised.value.rank, raised.value.error_type) == (1, "InjectedFault")
            assert names(graphlife.live_resources()) == ["decode"]
            for n in (4, 8, 4, 8):
                assert torch.equal(decode(n), x[:n] * 2)
            assert decode.sizes == (8,)

    (problem,) = report(tmp_path, status=1)["problems"]
    assert problem["rank"] == 1 and "graph 'decode/4' of 'boot' is rolled back" in problem["text"]


def test_a_skipped_size_leaves_nothing_in_the_closures_of_its_traceback(run, tmp_path):
    @run()
    def _(me):
        x, events = rows(me, 8), logged(me, tmp_path)

        def step(x):
            batch = []

            def forward():
                batch.append(x * 2)
                if is_capturing():
                    run_out_of_memory(me)
                return batch[0]

            return forward()

        with session(me) as boot:
            decode = boot.runner("decode", step, x, lazy=True)
        assert torch.equal(decode(), x * 2) and len(events("size.skipped")) == 1
        assert [(each["leaked"], each["kept"]) for each in events("rollback.measured")] == [(0, 0)]
        boot.close()


def test_a_runner_whose_sizes_all_fail_runs_eagerly(run):
    @run()
    def _(me):
        x = rows(me)
        with running(me, lambda x: x * x.sum().item(), x, sizes=SIZES, on_error="skip") as decode:
            assert decode.sizes == () and torch.equal(decode(1), x[:1] * 4)


@pytest.mark.parametrize("options", [{"lazy": True}, {"on_error": "skip"}])
def test_ranks_with_other_options_learn_that_at_once(run, options):
    @run(2)
    def _(me):
        with pytest.raises(CaptureAborted, match="is at the sizes"), session(me) as boot:
            boot.runner("decode", torch.neg, rows(me), **options if me.rank else {})


@pytest.mark.parametrize("peer", ["at another size", "absent"])
def test_ranks_that_are_out_of_step_get_an_error_although_they_skip(run, tmp_path, peer):
    @run(2)
    def _(me):
        arguments = {"sizes": SIZES, "lazy": True, "on_error": "skip"}
        with running(me, torch.neg, rows(me), **arguments, options={"timeout": SHORT}) as decode:
            if peer == "absent" and me.rank:
                wait_for(tmp_path / "raised")
                return
            said = "rank 1 did not reach" if peer == "absent" else "'decode/2'.*while.*'decode/4'"
            with pytest.raises(CaptureAborted, match=said):
                decode(2 + 2 * me.rank)
            (tmp_path / "raised").touch()
            with pytest.raises(StaleGraph, match="broken by an earlier error"):
                decode(2)


@pytest.mark.parametrize("lazy", [False, True])
def test_a_lost_device_is_not_skipped(run, lazy):
    def lose():
        raise DeviceLost("an illegal access")

    @run(2)
    def _(me):
        with (
            inject("capture.end", rank=1),
            inject("release.wait", lose, rank=1),
            pytest.raises(GraphlifeError, match="an illegal access") as raised,
            running(me, torch.neg, rows(me), lazy=lazy, on_error="skip") as decode,
        ):
            decode()
        assert type(raised.value) is (DeviceLost if me.rank else CaptureAborted)


def test_an_interrupt_is_not_skipped(run):
    @run(2)
    def _(me):
        kind, said = (KeyboardInterrupt, None) if me.rank else (CaptureAborted, "KeyboardInterrupt")
        with pytest.raises(kind, match=said), session(me) as boot:

            def step(x):
                if me.rank:
                    raise KeyboardInterrupt
                dist.all_reduce(x)
                return x

            boot.runner("decode", step, rows(me), sizes=SIZES, on_error="skip")
        assert boot.state == "rolled_back"


@pytest.mark.cpu
def test_an_interrupt_in_the_vote_before_a_collective_leaves_no_peer_in_that_collective(run):
    """gloo would keep the peer until this rank's process ends, which waits for the peer."""

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)

    @run(2)
    def _(me):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        kind = KeyboardInterrupt if me.rank else CaptureAborted
        with (
            summing(me, "torch") as add,
            running(me, add, rows(me), lazy=True) as decode,
            inject("ballot.read", interrupt, rank=1, skip=1),
            pytest.raises(kind),
        ):
            decode()
        dist.barrier()


def test_a_size_that_is_rolled_back_is_reset_before_its_maker_lets_go_of_it(run):
    """Only a reset by graphlife keeps cuBLAS's scratch for the graphs that stay."""

    @run()
    def _(me):
        x, seen = rows(me), []

        def job(undo):
            with boot.capture("late") as graph:
                x.add_(1)
            undo.callback(lambda: seen.append((dict(boot.graphs), graph.label)))
            raise MemoryError

        with session(me) as boot:
            sizes = policy.Sizes(boot._scope, "late", {8: "late"}, policy.Policy(is_lazy=True))
        sizes.capture(8, job)
        assert seen == [({}, "late")] and names(boot.resources) == ["late"]
        boot.close()


def test_bad_options_and_a_step_without_a_tensor_are_refused(run):
    @run()
    def _(me):
        x = rows(me)
        with session(me) as boot:
            with refused("lazy of runner 'a' is 'yes'. Pass True or False"):
                boot.runner("a", torch.neg, x, lazy="yes")
            with refused("on_error of runner 'a' is 'ignore'. Use 'raise' or 'skip'"):
                boot.runner("a", torch.neg, x, on_error="ignore")
            with refused("holds no tensor"):
                boot.runner("a", len, x, sizes=SIZES, on_error="skip")
            assert boot.resources == []
        boot.close()

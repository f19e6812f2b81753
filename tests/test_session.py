"""One rank: the ledger, nesting, checkpoints and ownership."""

import asyncio
import contextvars
import copy
import gc
import pickle
import threading
import types
import weakref

import pytest
import torch

from graphlife import CaptureSession, StaleGraph, current_session, live_resources, shutdown
from tests.support.helpers import communicator, names, part, python, refused, session, total


def test_a_committed_graph_replays_until_close(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)
        with session(me) as boot:
            assert (boot.state, current_session()) == ("open", boot)
            with boot.capture("double") as graph:
                y = x * 2
        assert (boot.state, current_session()) == ("committed", None)
        assert dict(boot.graphs) == {"double": graph}
        assert [(r.kind, r.name, r.owner) for r in boot.resources] == [
            ("pinned", f"float32[4] at {x.data_ptr():#x}", "boot"),
            ("graph", "double", "boot"),
        ]
        assert boot.resources[1].nbytes >= y.nbytes
        assert live_resources() == boot.resources
        x.fill_(21)
        graph.replay()
        assert y.tolist() == [42] * 4

        boot.close()
        boot.close()
        assert (boot.state, boot.resources, dict(boot.graphs)) == ("closed", [], {})
        with pytest.raises(StaleGraph, match=r"rank 0.*'double' of 'boot'"):
            graph.replay()


def test_a_session_keeps_none_of_its_callers_locals_alive(run):
    @run()
    def _(me):
        def boot():
            local = torch.ones(4, device=me.device)
            with session(me, disposable=True) as probe:
                probe.checkpoint()
            return weakref.ref(local)

        gc.disable()
        assert boot()() is None


def test_an_exception_rolls_back_and_comes_out_unchanged(run):
    @run()
    def _(me):
        x, error, undone = torch.ones(4, device=me.device), KeyError("mine"), []
        with pytest.raises(KeyError) as raised, session(me) as boot:
            with boot.capture("a") as graph:
                x.add_(1)
            boot.defer("undo", lambda: undone.append(1))
            raise error
        assert raised.value is error
        assert (boot.state, undone, x.tolist()) == ("rolled_back", [1], [1] * 4)
        with pytest.raises(StaleGraph):
            graph.replay()


def test_a_disposable_session_is_usable_inside_and_keeps_nothing(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)
        with session(me, disposable=True) as probe:
            with probe.capture("a") as graph:
                x.add_(1)
            graph.replay()
        assert (probe.state, x.tolist()) == ("rolled_back", [2] * 4)
        with pytest.raises(StaleGraph):
            graph.replay()


def test_a_nested_commit_is_provisional(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)
        with pytest.raises(KeyError), session(me) as boot:
            with CaptureSession("target") as target, target.capture("a") as graph:
                x.add_(1)
            assert target.state == "committed"
            assert [r.owner for r in boot.resources] == 2 * ["boot/target"]
            raise KeyError
        assert (boot.state, target.state) == ("rolled_back", "rolled_back")
        with pytest.raises(StaleGraph):
            graph.replay()


def test_a_caught_nested_failure_spares_its_siblings(run):
    @run()
    def _(me):
        x = torch.ones(4, device=me.device)
        with session(me) as boot:
            with CaptureSession("target") as target, target.capture("a"):
                x.add_(1)
            with pytest.raises(KeyError), CaptureSession("draft") as draft:
                with draft.capture("a"):
                    x.add_(10)
                raise KeyError
            assert current_session() is boot
        assert [s.state for s in (boot, target, draft)] == ["committed", "committed", "rolled_back"]
        target.graphs["a"].replay()
        assert x.tolist() == [2] * 4
        target.close()
        assert (boot.state, boot.resources) == ("committed", [])
        boot.close()


def test_a_checkpoint_releases_only_what_came_after_it(run):
    @run()
    def _(me):
        x, undone = torch.zeros(4, device=me.device), []
        with session(me) as boot:
            with boot.capture("kept") as kept:
                x.add_(1)
            boot.defer("early", lambda: undone.append("early"))
            mark = boot.checkpoint()
            for _ in range(2):
                with boot.capture("again") as dropped:
                    x.add_(10)
                with CaptureSession("inner") as inner:
                    inner.defer("late", lambda: undone.append("late"))
                boot.rollback(mark)
                assert (names(boot.resources), inner.state) == (["kept", "early"], "rolled_back")
                with pytest.raises(StaleGraph):
                    dropped.replay()
        kept.replay()
        assert (x.tolist(), undone) == ([1] * 4, ["late", "late"])
        boot.close()


def test_rollback_restores_the_random_state(run):
    @run()
    def _(me):
        torch.manual_seed(1)
        expected = torch.rand(4, device=me.device)
        torch.manual_seed(1)
        with session(me, disposable=True) as probe:
            mark = probe.checkpoint()
            torch.rand(9, device=me.device)
            probe.rollback(mark)
            assert torch.equal(torch.rand(4, device=me.device), expected)
        assert torch.equal(torch.rand(4, device=me.device), expected)


def test_a_recorded_resource_is_listed_and_released_once():
    released = []
    table = types.SimpleNamespace(kind="table", name="t", nbytes=12)
    table.release = lambda: released.append(1)
    with CaptureSession("boot", device="cpu") as boot:
        assert boot.record(table) is table
    assert [(r.kind, r.name, r.nbytes) for r in boot.resources] == [("table", "t", 12)]
    boot.close()
    boot.close()
    assert released == [1]


def test_another_thread_has_its_own_owner():
    seen = []

    def other():
        seen.append(current_session())
        with CaptureSession("theirs", device="cpu") as theirs:
            theirs.defer("theirs", lambda: None)
        seen.append(theirs)

    with CaptureSession("ours", device="cpu", disposable=True) as ours:
        thread = threading.Thread(target=other)
        thread.start()
        thread.join(30)
        assert ours.resources == []
    nobody, theirs = seen
    assert (nobody, theirs.state, theirs.resources[0].owner) == (None, "committed", "theirs")
    theirs.close()


def test_tasks_have_their_own_owners():
    async def task(name):
        with CaptureSession(name, device="cpu"):
            await asyncio.sleep(0)
            return current_session().name

    async def both():
        return await asyncio.gather(task("a"), task("b"))

    assert asyncio.run(both()) == ["a", "b"]


def test_a_copied_context_forgets_a_finished_session():
    with CaptureSession("boot", device="cpu") as boot:
        with CaptureSession("inner"):
            context = contextvars.copy_context()
        assert context.run(current_session) is boot
    assert context.run(current_session) is None


def test_dropping_an_unclosed_session_only_warns(run):
    @run(leaks=True)
    def _(me):
        x, undone = torch.zeros(4, device=me.device), []
        with session(me) as boot:
            boot.defer("undo", lambda: undone.append(1))
            with boot.capture("a") as graph:
                x.add_(1)
        with pytest.warns(RuntimeWarning, match="'boot' was dropped on rank 0 with 3 resources"):
            del boot
            gc.collect()
        graph.replay()
        assert (x.tolist(), undone, names(live_resources())) == ([1] * 4, [], ["undo", "a"])


DROPPING = """
import graphlife

for number in range({count}):
    with graphlife.CaptureSession(f"boot {{number}}", device="cpu") as boot:
        boot.defer("undo", lambda: None)
"""


@pytest.mark.parametrize(("count", "warnings"), [(21, 1), (1, 0)])
def test_dropped_sessions_give_one_visible_warning_and_the_exit_gives_none(count, warnings):
    printed = python("-c", DROPPING.format(count=count), env={"PYTHONWARNINGS": ""}).stderr
    assert printed.count("Warning: CaptureSession 'boot") == warnings


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_graph_and_a_session_cannot_be_copied(duplicate):
    x = torch.zeros(4)
    with CaptureSession("boot", device="cpu") as boot, boot.capture("step") as graph:
        x.add_(1)
    with refused("cannot copy or pickle graph 'step' of 'boot'"):
        duplicate(graph)
    with refused("cannot copy or pickle CaptureSession 'boot'"):
        duplicate(boot)
    graph.replay()
    assert x.tolist() == [1] * 4
    boot.close()


@pytest.mark.cpu
def test_a_dropped_sessions_graph_still_replays(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)
        with pytest.warns(RuntimeWarning, match="was dropped") as caught:
            for _ in range(21):
                with session(me) as boot, boot.capture("step") as graph:
                    y = reduce.all_reduce(x)
            del boot
        assert len(caught) == 1
        graph.replay()
        assert torch.equal(y, total(me))
        shutdown(destroy_groups=False)

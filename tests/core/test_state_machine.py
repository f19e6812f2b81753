"""Seeded random programs over nesting, checkpoints, suspension and closing, against a model."""

import contextlib
import dataclasses
import gc

import pytest
import torch
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from graphlife import StaleGraph, UsageError, current_session, live_resources, shutdown
from tests.support.helpers import communicator, part, session, total

ENDED = ("rolled_back", "closed")
picks = st.integers(0, 99)


@dataclasses.dataclass(eq=False)
class Thing:
    """A graph with its result, or else an undo callable."""

    graph: object = None
    result: object = None
    is_live: bool = True
    undone: int = 0

    def undo(self):
        self.undone += 1


@dataclasses.dataclass(eq=False)
class Node:
    """What we expect of one session. ``contents`` has its things and nested nodes, in order."""

    real: object
    parent: "Node | None"
    is_disposable: bool
    state: str = "open"
    contents: list = dataclasses.field(default_factory=list)
    marks: list = dataclasses.field(default_factory=list)

    def tree(self):
        yield self
        for child in self.contents:
            if isinstance(child, Node):
                yield from child.tree()

    def end(self, state, since=None):
        for item in self.contents[since:]:
            if isinstance(item, Thing):
                item.is_live = False
            elif item.state not in ENDED:
                item.end(state)
        if since is None:
            self.state = state

    def move(self, old, new):
        for node in self.tree():
            node.state = new if node.state == old else node.state


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, me, reduce, met):
        super().__init__()
        self.me, self.reduce, self.met = me, reduce, met
        self.x, self.nodes, self.stack, self.labels = part(me), [], [], 0

    def teardown(self):
        while self.stack:
            self.leave(fails=False)
        for node in reversed(self.nodes):
            node.real.close()
            node.end("closed")
        self.everything_is_as_the_model_says(states=False)
        assert live_resources() == []

    def pick(self, number):
        return self.nodes[-1 - number % len(self.nodes)]

    @precondition(lambda self: len(self.stack) < 3)
    @rule(is_disposable=st.sampled_from([False, False, False, True]))
    def enter(self, is_disposable):
        real = session(self.me, f"s{len(self.nodes)}", disposable=is_disposable).__enter__()
        node = Node(real, self.stack[-1] if self.stack else None, is_disposable)
        if self.stack:
            self.stack[-1].contents.append(node)
        self.stack.append(node)
        self.nodes.append(node)

    @precondition(lambda self: self.stack)
    @rule(fails=st.sampled_from([False, False, False, True]))
    def leave(self, fails):
        node = self.stack.pop()
        node.real.__exit__(*((KeyError, KeyError(), None) if fails else (None,) * 3))
        if fails or node.is_disposable:
            node.end("rolled_back")
        else:
            node.state = "committed"

    @initialize()
    def boot(self):
        """Chance alone would seldom get as far as something to suspend."""
        for _ in range(2):
            self.enter(is_disposable=False)
            self.capture()
            self.defer()
        self.leave_all()

    @precondition(lambda self: self.stack)
    @rule()
    def leave_all(self):
        while self.stack:
            self.leave(fails=False)

    @precondition(lambda self: self.stack)
    @rule()
    def capture(self):
        self.labels += 1
        with self.stack[-1].real.capture(f"g{self.labels}") as graph:
            result = self.reduce.all_reduce(self.x)
        self.stack[-1].contents.append(Thing(graph, result))

    @precondition(lambda self: self.stack)
    @rule()
    def defer(self):
        self.stack[-1].contents.append(thing := Thing())
        self.stack[-1].real.defer("undo", thing.undo)

    @precondition(lambda self: self.stack)
    @rule()
    def checkpoint(self):
        node = self.stack[-1]
        node.marks.append((node.real.checkpoint(), len(node.contents)))

    @precondition(lambda self: self.stack and self.stack[-1].marks)
    @rule(number=picks)
    def roll_back(self, number):
        node = self.stack[-1]
        del node.marks[number % len(node.marks) + 1 :]
        mark, since = node.marks[-1]
        node.real.rollback(mark)
        node.end("rolled_back", since)
        self.met.add("roll back")

    @rule(number=picks, verb=st.sampled_from(["suspend", "suspend", "resume"]))
    def sleep_or_wake(self, number, verb):
        node = root = self.pick(number)
        while root.parent:
            root = root.parent
        is_under_sleeper = node.parent and node.parent.state == "suspended"
        is_refused = root.state == "open" or node.state in ENDED
        is_refused |= bool(verb == "resume" and is_under_sleeper)
        with pytest.raises(UsageError) if is_refused else contextlib.nullcontext():
            getattr(node.real, verb)()
        if not is_refused:
            self.met.add(f"{verb} {node.state}")
            node.move(*("committed", "suspended")[:: 1 if verb == "suspend" else -1])

    @rule(number=picks)
    def close(self, number):
        node = self.pick(number)
        with pytest.raises(UsageError) if node.state == "open" else contextlib.nullcontext():
            node.real.close()
        self.met.add(f"close {node.state}")
        if node.state not in ("open", *ENDED):
            node.end("closed")

    @invariant()
    def everything_is_as_the_model_says(self, states=True):
        assert current_session() is (self.stack[-1].real if self.stack else None)
        for node in self.nodes:
            assert not states or node.real.state == node.state
            things = [item for item in node.contents if isinstance(item, Thing)]
            live = [thing.graph for thing in things if thing.graph and thing.is_live]
            assert list(node.real.graphs.values()) == live
            assert node.state not in ENDED or node.real.resources == []
            for thing in things:
                if thing.graph is None:
                    assert thing.undone == (not thing.is_live)
                elif thing.is_live and node.state != "suspended":
                    thing.result.zero_()
                    thing.graph.replay()
                    assert torch.equal(thing.result, total(self.me))
                else:
                    with pytest.raises(StaleGraph):
                        thing.graph.replay()


@pytest.mark.parametrize(("world_size", "programs"), [(1, 60), (2, 40)])
def test_random_lifecycles(run, world_size, programs):
    @run(world_size, timeout=600)
    def _(me):
        """With one seed, every rank runs the same programs. Only a single rank can shrink one."""
        reduce, met = communicator(me), set()
        gc.freeze()  # each transaction collects, which is slow over all of torch
        chosen = settings(
            max_examples=programs,
            stateful_step_count=40,
            phases=[Phase.generate, Phase.shrink][: 2 if me.world_size == 1 else 1],
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(seed(1)(lambda: Lifecycle(me, reduce, met)), settings=chosen)
        assert met >= {"roll back", "suspend committed", "resume suspended", "close suspended"}
        shutdown()

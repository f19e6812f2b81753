"""The diagnosis of positions that real ranks reach only by chance."""

import pytest

from graphlife.monitor.diagnosis import Life, Position, diagnose
from graphlife.monitor.record import IS_ALONE, IS_LAUNCHING, Launch, Progress

PROGRESS = {
    "": Progress.FINISHED,
    "!": Progress.RUNNING,
    "~": Progress.RUNNING,
    "?": Progress.QUEUED,
}
WORLD = {"boot": range(64)}


def position(rank, text):
    """``a1 b1! a2?``: one replay is finished, one runs, and one is queued.

    The graph ``z`` is the rank's own, ``e`` is an eager step, and after ``~`` the host is in it.
    """
    launches = [
        Launch(n, 1.0, "boot", w[0].strip("e"), int(w[1]), PROGRESS[w[2:]], flags)
        for n, w in enumerate(text.split(), 1)
        for flags in [IS_ALONE * ("z" in w) | IS_LAUNCHING * ("~" in w)]
    ]
    return Position(rank, Life.ALIVE, launches)


@pytest.mark.parametrize(
    ("ranks", "cause", "culprit"),
    [
        (["a1 a2! a3?", "a1"], "behind", 1),
        (["a1!", ""], "behind", 1),
        (["a1 z1 z2 a2!", "a1"], "behind", 1),
        (["a1 a2!", "a1 b1!", "a1 a2!"], "other_graph", 1),
        (["a1 b1!", "a1 a2!", "a1 a2!"], "other_graph", 0),
        (["a1 a2!", "a1 b1!"], "other_graph", None),
        (["a1 a2!", "a1 b1 a2!", "a1 a2!"], "other_graph", 1),
        (["a1 a2! a3?", "a1 b1! a2?", "a1 a2!"], "other_graph", 1),
        (["a1 a2!", "a1 a2 b1!", "a1 a2 b1!"], "kernel", 0),
        (["a1 a2!", "a1 a2"], "kernel", 0),
        (["a1 a2!", "a1 a2?"], "kernel", 1),
        (["a1 a2!", "a1 a2!"], "kernel", None),
        (["a1 e1!", "a1 e1~"], "behind", 1),
        (["a1 a2~", "a1 a2!"], "behind", 0),
        (["a1 e1~", "a1"], "behind", 1),
        (["a1 e1~", "a1 e1~"], "step", None),
    ],
)
def test_the_cause_and_the_culprit(ranks, cause, culprit):
    found = diagnose([position(*each) for each in enumerate(ranks)], WORLD)
    assert (found.cause, found.culprit) == (cause, culprit), found.text


def test_another_pipeline_stage_is_listed_but_not_compared():
    found = diagnose([*map(position, range(3), ["a1 a2!", "a1", "b1"])], {"boot": (0, 1)})
    assert (found.cause, found.culprit) == ("behind", 1)
    assert found.text.endswith("rank 2 last launched graph 'b' of 'boot', replay 1.")


@pytest.mark.parametrize("own_stage", [(0,), (1,)])
def test_a_stage_that_waits_is_not_blamed_since_it_may_wait_for_another(own_stage):
    found = diagnose([position(0, "a1"), position(1, "a1 a2?")], {"boot": own_stage})
    assert found.culprit is None and "may wait for another pipeline stage" in found.text


def test_many_ranks_give_a_short_text():
    found = diagnose([position(rank, f"{chr(256 + rank)}1!") for rank in range(64)], WORLD)
    assert found.text.endswith("58 more are elsewhere.")

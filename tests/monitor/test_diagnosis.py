"""The diagnosis of positions that real ranks reach only by chance."""

import pytest

from graphlife.monitor.diagnosis import Life, Position, diagnose
from graphlife.monitor.record import IS_ALONE, Launch, Progress

PROGRESS = {"": Progress.FINISHED, "!": Progress.RUNNING, "?": Progress.QUEUED}


def position(rank, text):
    """``a1 b1! a2?``: one replay is finished, one runs, and one is queued. ``z`` is its own."""
    launches = [
        Launch(n, 1.0, "boot", w[0], int(w[1]), PROGRESS[w[2:]], IS_ALONE * (w[0] == "z"))
        for n, w in enumerate(text.split(), 1)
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
    ],
)
def test_the_cause_and_the_culprit(ranks, cause, culprit):
    found = diagnose([position(*each) for each in enumerate(ranks)])
    assert (found.cause, found.culprit) == (cause, culprit), found.text


def test_another_pipeline_stage_is_listed_but_not_compared():
    found = diagnose([*map(position, range(3), ["a1 a2!", "a1", "b1"])], together=(0, 1))
    assert (found.cause, found.culprit) == ("behind", 1)
    assert found.text.endswith("rank 2 last launched graph 'b' of 'boot', replay 1.")


def test_many_ranks_give_a_short_text():
    found = diagnose([position(rank, f"{chr(256 + rank)}1!") for rank in range(64)])
    assert found.text.endswith("58 more are elsewhere.")

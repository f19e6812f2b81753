"""A manifest stays small under any number of eager calls, and still tells where ranks differ."""

import gc
import itertools
import re
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from graphlife import CaptureAborted
from graphlife.core.consensus.manifest import Item, Manifest, first_difference
from tests.support.helpers import communicator, part, session

PAIR = (0, 1)


def difference(*calls_by_rank):
    manifests = [Manifest(), Manifest()]
    for manifest, calls in zip(manifests, calls_by_rank, strict=True):
        for call in calls:
            manifest.append(Item(call, PAIR))
        manifest.extend([Item("the graph", PAIR)])
    assert manifests[0].digest(PAIR) != manifests[1].digest(PAIR)
    return first_difference({rank: each.lines(PAIR) for rank, each in enumerate(manifests)})


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("abab", "abba", "first difference is entry 3, where rank 0 has a and rank 1 has b"),
        ("ab" * 500, "ab" * 200 + "c" + "ba" * 299 + "b", "entry 401, .* and rank 1 has c$"),
        ("a" * 999, "a" * 1000, "entry 1000, where rank 0 has the graph and rank 1 has a"),
        ("ab" * 500, "ab" * 200 + "ba" + "ab" * 299, "eager calls differ at entry 3 or later"),
    ],
    ids=["few", "new kind", "one more", "reordered"],
)
def test_the_first_difference_among_eager_calls(ours, theirs, expected):
    assert re.search(expected, difference(ours, theirs))


GROUPS = [group for size in (1, 2, 3, 4) for group in itertools.combinations(range(4), size)]
ITEMS = st.lists(st.builds(Item, st.sampled_from("abc"), st.sampled_from(GROUPS)), max_size=12)


@given(ITEMS, ITEMS, ITEMS)
def test_a_digest_covers_what_its_ranks_share_and_nothing_that_was_rewound(first, undone, last):
    manifest = Manifest()
    for item in first:
        manifest.append(item)
    mark = manifest.mark()
    for _ in range(2):
        manifest.extend(undone)
        manifest.rewind(mark)
    manifest.extend(last)
    for ranks in GROUPS:
        shared = [item.text for item in first + last if set(ranks) <= set(item.ranks)]
        assert [text for _, text, _ in manifest.lines(ranks)] == shared
        assert manifest.digest(ranks) == Manifest(Item(t, ranks) for t in shared).digest(ranks)
    assert manifest.subgroups(GROUPS[-1]) == sorted({i.ranks for i in first + last} - {GROUPS[-1]})


def test_ever_new_calls_leave_a_manifest_small():
    manifest = Manifest()
    for number in range(10_000):
        manifest.append(Item(str(number), PAIR))
    assert len([*manifest]) == 256 + 64


@pytest.mark.cpu
def test_eager_calls_in_an_open_session_leave_memory_flat(run):
    @run(2)
    def _(me):
        reduce, x = communicator(me), part(me)

        def bytes_after(calls):
            for number in range(calls):
                reduce.all_reduce(x[: 8 << number % 3])
            gc.collect()
            sys._clear_type_cache()  # it keeps a varying number of the names that torch looks up
            return tracemalloc.get_traced_memory()[0]

        with (
            pytest.raises(CaptureAborted, match=r"entry 703, .* has graph '1'"),
            session(me) as boot,
        ):
            tracemalloc.start()
            few = bytes_after(100)
            assert bytes_after(600) - few < 6000
            tracemalloc.stop()
            mark = boot.checkpoint()
            bytes_after(100)
            boot.rollback(mark)
            bytes_after(1)
            with boot.capture(str(me.rank)):
                pass

"""The test helpers fail when they should."""

import os
import time

import pytest

from graphlife import CaptureSession, UsageError
from graphlife.testing import RanksFailed, assert_no_leaks, inject, run_ranks, usage


def test_results_come_back_in_rank_order():
    results = run_ranks(lambda me: (me.rank, os.environ["WORD"]), 2, env={"WORD": "hello"})
    assert results == [(0, "hello"), (1, "hello")]


@pytest.mark.parametrize(
    ("body", "story"),
    [
        (lambda me: me.rank and {}["key"], r"(?s)rank 1 raised.*KeyError: 'key'"),
        (lambda me: me.rank and os._exit(7), "rank 1 died with status 7"),
        (lambda me: me.rank and time.sleep(600), "rank 1 did not finish"),
    ],
    ids=["raises", "dies", "hangs"],
)
def test_a_failing_rank_fails_the_run(body, story):
    run_ranks(lambda me: None, 1)  # the first run pays for importing torch
    with pytest.raises(RanksFailed, match=story):
        run_ranks(body, 2, timeout=5)


def test_a_fault_that_never_strikes_is_an_error():
    with pytest.raises(AssertionError, match="no fault was made"), inject("vote"):
        pass
    with pytest.raises(UsageError, match="no step 'votes'"), inject("votes"):
        pass


def test_leaks_are_named(tmp_path):
    baseline = usage()
    with CaptureSession("boot", device="cpu") as boot:
        boot.defer("undo", lambda: None)
    with pytest.raises(AssertionError, match="deferred 'undo' of 'boot'"):
        assert_no_leaks()
    boot.close()
    with (tmp_path / "open").open("w"), pytest.raises(AssertionError, match="file descriptors"):
        assert_no_leaks(baseline)
    assert_no_leaks(baseline)

"""What the report makes of flight records: whole, damaged, packed, and of servers that run."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureSession, testing
from graphlife.monitor import record
from graphlife.report.usage import best_sizes
from tests.support.helpers import python, session
from tests.support.monitoring import report, served, watched
from tests.support.runners import rows, running, summing


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return served(tmp_path_factory.mktemp("served"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "logs")


def test_a_served_run_has_its_evidence_its_unused_graphs_and_better_sizes(original):
    lines = python("-m", "graphlife", "report", original).stdout.splitlines()
    assert lines[:2] == [
        "OK: nothing is wrong on ranks 0, 1. 30 replays recorded. Ranks 0, 1 closed all sessions.",
        "Padding: 44% of the rows in the decode graphs of 'boot'. With the sizes 5, 17, it would "
        "have been 0%.",
    ]
    cells = [line.split() for line in lines]
    assert ["boot", "decode", "8,", "32", "1,", "2", "30", "44%"] in cells
    assert ["boot", "too", "large", "1"] in cells


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda data: data[:5000], "all, since it has 5,000 bytes"),
        (lambda data: b"", "all, since it is no flight record"),
        (lambda data: b"PK some other file", "all, since it is no flight record"),
        (lambda data: data[:24] + b"\2" + data[25:], "all, since it has format 2"),
        (lambda data: data[:40] + b"?" + data[41:], "all, since it has a torn or damaged header"),
        (lambda data: data.replace(b"padding", b"pudding"), "its counts, since it has a torn"),
    ],
)
def test_a_torn_or_foreign_record_is_named_and_the_rest_is_reported(folder, spoil, words):
    (path,) = folder.glob("flight/rank-1-*")
    path.write_bytes(spoil(path.read_bytes()))
    found = report(folder, status=0)
    (skipped,) = found["skipped"]
    assert skipped.startswith(f"{path}: {words}")
    assert found["serving"][0]["replays"] == 30 and found["uses"][0]["better_sizes"] == [5, 17]
    assert ("Rank 1 has no readable flight record" in found["verdict"]) == ("all" in words)


def test_garbage_among_the_entries_is_passed_over(folder):
    (path,) = folder.glob("flight/rank-1-*")
    with path.open("r+b") as file:
        file.seek(record.MARKS_AT)
        file.write(random.Random(0).randbytes(record.USAGE_AT - record.MARKS_AT))
    assert [row["replays"] for row in report(folder, status=0)["serving"]] == [30, 30]


def test_records_are_read_from_an_archive_and_never_overwritten(folder, tmp_path):
    packed = shutil.make_archive(tmp_path / "packed", "gztar", folder)
    assert report(packed, status=0)["serving"] == report(folder, status=0)["serving"]
    path = next(folder.glob("flight/*"))
    python("-m", "graphlife", "report", folder, "--html", path, status=2)
    assert path.stat().st_size == record.SIZE


def test_a_server_that_still_runs_is_told_from_one_that_has_ended(tmp_path):
    def serve(me):
        with running(me, torch.neg, rows(me)) as decode:
            decode()
            return report(tmp_path, status=0)["verdict"]

    (verdict,) = testing.run_ranks(serve, 1, env=watched(tmp_path))
    assert verdict.endswith("so the process probably still runs.")
    assert report(tmp_path, status=0)["verdict"].endswith("Rank 0 closed all sessions.")


def test_a_hang_that_was_killed_before_the_monitor_spoke_is_found_in_the_records(tmp_path):
    def hang(me):
        threading.Timer(13, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with contextlib.ExitStack() as stack:
            add_up = stack.enter_context(summing(me, "graphlife"))
            decode = stack.enter_context(running(me, add_up, rows(me), options={"check": "off"}))
            decode()
            time.sleep(60) if me.rank else decode()

    env = watched(tmp_path) | {"GRAPHLIFE_STALL": "600"}
    testing.run_ranks(hang, 2, env=env, may_die=range(2))
    first = report(tmp_path, status=1)["problems"][0]
    assert (first["kind"], first["rank"]) == ("stall", 1)
    assert "rank 0 waits in graph 'decode' of 'boot', replay 2" in first["text"]


def test_a_hang_inside_an_eager_step_is_found_and_other_stages_are_not_compared(tmp_path):
    def hang(me):
        def step(x):
            time.sleep(60 * (len(x) == 8))
            return -x

        stage = [dist.new_group([0, 1]), dist.new_group([2])][me.rank // 2]
        with session(me), CaptureSession("stage", group=stage, device="cpu", check="off") as own:
            decode = own.runner("decode", step, rows(me), sizes=[1, 2])
        threading.Timer(13, os.kill, [os.getpid(), signal.SIGKILL]).start()
        decode(1 + me.rank // 2)
        time.sleep(60) if me.rank else decode(8)

    testing.run_ranks(hang, 3, env=watched(tmp_path), may_die=range(3))
    first = report(tmp_path, status=1)["problems"][0]
    assert (first["kind"], first["rank"]) == ("stall", 1)
    assert "rank 0 is still launching eager step 1 of 'boot/stage'" in first["text"]


@pytest.mark.parametrize("seed", range(20))
def test_the_padding_of_the_better_sizes_is_right_and_near_the_best(seed):
    dice = random.Random(seed)
    batches = {dice.randrange(1, 65): dice.randrange(1, 100) for _ in range(10)}

    def padding(sizes):
        return sum(n * (min(s for s in sizes if s >= rows) - rows) for rows, n in batches.items())

    sizes, padded = best_sizes(batches, 4)
    choices = ((*each, max(batches)) for each in itertools.combinations(batches, 3))
    assert len(sizes) == 4 and padded == padding(sizes) <= 1.5 * min(map(padding, choices))

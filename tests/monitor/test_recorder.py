"""The flight record: what it holds, what it survives, and what it costs in memory."""

import logging
import os
import resource
import shutil
import signal
import time
import tracemalloc

import pytest
import torch

from graphlife import configure_logging
from graphlife.core.capture import naming
from graphlife.monitor import record
from graphlife.monitor.monitor import existing, monitor
from graphlife.monitor.record import Progress
from tests.support.helpers import capture_in, session, synchronize
from tests.support.monitoring import record_of, report, slow_kernel, until, watched
from tests.support.runners import rows, running


def names(launches):
    return [(each.label, each.nth) for each in launches]


def test_the_latest_replays_survive_sigkill(run, tmp_path, style):
    @run(env=watched(tmp_path), may_die=[0])
    def _(me):
        x = rows(me)
        with session(me) as boot:
            graph, _ = capture_in(boot, style, "foreign/0", x.neg)
        for n in range(3000):
            (graph if n % 2 else boot.graphs["foreign/0"]).replay()
        os.kill(os.getpid(), signal.SIGKILL)

    launches = record_of(tmp_path).launches()
    assert names(launches) == [("foreign/0", n + 1) for n in range(3000 - record.SLOTS, 3000)]
    time.sleep(5)
    found = report(tmp_path, status=0)
    assert (found["serving"][0]["ending"], found["serving"][0]["replays"]) == ("cut", 3000)
    assert found["serving"][0]["last_launches"][-1]["count"] == 3000
    assert "the record ends with no shutdown" in found["verdict"]


@pytest.mark.cuda
def test_the_device_marks_a_replay_and_the_host_does_not_wait(run, style):
    @run()
    def _(me):
        with session(me) as boot:
            graph, _ = capture_in(boot, style, "slow", slow_kernel(me, 1))
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
            graph.replay()

        def progress():
            return [each.progress for each in monitor().recorder.record.launches()]

        until(lambda: progress() == [Progress.RUNNING, Progress.QUEUED])
        synchronize(me)
        assert progress() == [Progress.FINISHED] * 2
        boot.close()


def test_the_pieces_of_a_step_are_one_launch(run, style):
    @run()
    def _(me):
        x = rows(me)
        with session(me) as boot, naming("piecewise/8"):
            labels = "piecewise/8", "piecewise/8#2", "piecewise/8#3"
            pieces = [capture_in(boot, style, label, x.neg)[0] for label in labels]
        for piece in pieces * 2:
            piece.replay()
            synchronize(me)
            last = monitor().recorder.record.launches()[-1]
            assert last.is_unfinished == (piece is not pieces[-1])
        launches = monitor().recorder.record.launches()
        assert names(launches) == [("piecewise/8", 1), ("piecewise/8", 2)]
        boot.close()


def test_a_runners_steps_are_counted_with_their_padding_and_reasons(run, tmp_path):
    @run(env=watched(tmp_path) | {"GRAPHLIFE_CHECK": "off"})
    def _(me):
        with running(me, torch.neg, rows(me, 32), sizes=(1, 8, 16), lazy=True) as decode:
            for n in [16, 8, *[3] * 10, *[9] * 4, 32, 32]:
                decode(n)

    found = report(tmp_path, status=0)
    assert found["verdict"] == (
        "nothing is wrong on rank 0. 14 replays recorded. Rank 0 closed all sessions."
    )
    (use,) = found["uses"]
    assert use["replays"] == {"decode/8": 10, "decode/16": 4} and use["unused"] == []
    assert (use["rows"], use["padding"]) == (66, 78)
    assert (use["better_sizes"], use["better_padding"]) == ([3, 9], 0)
    assert {row["reason"]: row["steps"] for row in found["eager"]} == {
        "not_captured": 2,
        "too_large": 2,
    }


def test_the_record_holds_no_tensor_contents(run, tmp_path):
    @run(env=watched(tmp_path))
    def _(me):
        secret = torch.tensor([*b"a prompt"] * 8, dtype=torch.uint8, device=me.device).view(8, 8)
        with running(me, torch.clone, secret, sizes=[4]) as decode:
            decode(3), decode(8)

    (path,) = tmp_path.glob("flight/*")
    assert path.stat().st_size == record.SIZE and b"a prompt" not in path.read_bytes()


@pytest.mark.parametrize("harm", ["emptied", "removed"])
def test_a_record_that_is_emptied_or_removed_comes_back_whole(run, tmp_path, harm):
    @run(env=watched(tmp_path))
    def _(me):
        x = rows(me)
        with session(me) as boot, boot.capture("step") as graph:
            x.add_(1)
        graph.replay()
        (path,) = tmp_path.glob("flight/*")
        os.truncate(path, 0) if harm == "emptied" else shutil.rmtree(path.parent)
        graph.replay()
        until(lambda: path.exists() and path.stat().st_size == record.SIZE)
        boot.close()

    assert names(record_of(tmp_path).launches()) == [("step", 1), ("step", 2)]


@pytest.mark.parametrize("trouble", ["full", "no folder"])
def test_a_log_folder_that_takes_nothing_gives_one_warning(run, tmp_path, trouble):
    @run()
    def _(me):
        said, x = [], rows(me)
        logging.getLogger("graphlife").addFilter(lambda each: said.append(each.getMessage()))
        if trouble == "no folder":
            (tmp_path / "file").touch()
        configure_logging(tmp_path / "file" / "logs")
        with running(me, torch.neg, x) as decode:
            if trouble == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
            for _ in range(100):
                assert torch.equal(decode(), -x)
                time.sleep(0.01)
        assert len(said) == 1 and "Choose a writable log folder" in said[0]


def test_memory_is_flat_over_many_replays(run, tmp_path):
    @run(env=watched(tmp_path))
    def _(me):
        x = rows(me)
        with session(me) as boot, boot.capture("step") as graph:
            x.neg_()
        tracemalloc.start()
        taken = []
        for _ in range(2):
            for _ in range(10_000):
                graph.replay()
            taken.append(tracemalloc.get_traced_memory()[0])
        assert taken[1] - taken[0] < 10_000
        boot.close()


def test_off_records_nothing(run, tmp_path):
    @run(env=watched(tmp_path) | {"GRAPHLIFE_STALL": "off"})
    def _(me):
        with running(me, torch.neg, rows(me)) as decode:
            decode()
        assert existing() is None

    assert report(tmp_path, status=0)["verdict"] == "nothing is wrong on rank 0."

"""The log: complete, flushed, versioned, and no trouble to the host program."""

import json
import logging

import pytest
import structlog
import torch

from graphlife import CaptureAborted, CaptureSession, configure_logging
from tests.support.helpers import communicator, part, python, read_events, session, wait_for


def test_each_rank_logs_every_step_to_its_own_file(run, tmp_path):
    @run(2, env={"GRAPHLIFE_LOG_DIR": str(tmp_path / "logs")})
    def _(me):
        reduce, x = communicator(me), part(me)
        with session(me) as boot, boot.capture("decode") as graph:
            reduce.all_reduce(x)
        logged = read_events(tmp_path / "logs", me.rank)
        graph.replay()
        assert read_events(tmp_path / "logs", me.rank) == logged
        boot.close()

    for rank in (0, 1):
        events = read_events(tmp_path / "logs", rank)
        assert {(event["graphlife"], event["rank"]) for event in events} == {(1, rank)}
        assert [event["sequence"] for event in events] == [*range(len(events))]
        kinds = {event["serial"]: event["kind"] for event in events if "serial" in event}
        (held,) = (event["holds"] for event in events if "holds" in event)
        assert [kinds[serial] for serial in held] == ["channel", "pinned"]
        assert [event["event"] for event in events if event.get("session") == "boot"] == [
            "session.opened",
            "capture.started",
            "resource.recorded",
            *2 * ["vote.cast", "vote.decided"],
            "channel.opened",
            "resource.recorded",
            "audit.finished",
            "resource.recorded",
            "capture.finished",
            "vote.cast",
            "vote.decided",
            "session.committed",
            *3 * ["resource.released"],
            "session.closed",
        ]


def test_a_failing_rank_logs_its_error_before_it_waits(run, tmp_path):
    @run(2)
    def _(me):
        configure_logging(tmp_path)
        logger = logging.getLogger("graphlife")
        logger.addFilter(lambda record: (tmp_path / "logged").touch())
        reduce = communicator(me)
        with pytest.raises((KeyError, CaptureAborted)), session(me):
            reduce.warmup()
            if me.rank == 1:
                raise KeyError("first\n\udc80")
            wait_for(tmp_path / "logged")  # rank 1 cannot finish until this rank goes on
            failures = [e for e in read_events(tmp_path, 1) if e["level"] == "error"]
            assert [(e["event"], e["session"]) for e in failures] == [("session.failed", "boot")]


@pytest.mark.cpu
def test_the_hosts_logging_is_left_alone(run, tmp_path):
    @run()
    def _(me):
        assert not structlog.is_configured()
        theirs = []
        structlog.configure(processors=[lambda *event: theirs.append(event)])
        before = structlog.get_config(), list(logging.root.handlers), logging.root.level
        configure_logging(tmp_path)
        with session(me):
            pass
        assert (structlog.get_config(), logging.root.handlers, logging.root.level) == before
        assert not theirs and not logging.getLogger("graphlife").handlers
        assert read_events(tmp_path, 0)[-1]["event"] == "session.committed"


@pytest.mark.parametrize("folder", ["file/logs", "full"])
def test_an_unwritable_folder_or_a_full_disk_warns_once_and_fails_nothing(tmp_path, caplog, folder):
    (tmp_path / "file").touch()
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "rank-0.jsonl").symlink_to("/dev/full")
    configure_logging(tmp_path / folder)
    x = torch.zeros(1)
    try:
        with CaptureSession("boot", device="cpu") as boot, boot.capture("step") as graph:
            x.add_(1)
        graph.replay()
        boot.close()
    finally:
        configure_logging(None)
    assert x.item() == 1
    assert ["events are being lost" in message for message in caplog.messages] == [True]


def test_a_dash_sends_the_events_to_standard_error(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    configure_logging("-")
    try:
        with CaptureSession("boot", device="cpu"):
            pass
    finally:
        configure_logging(None)
    opened, committed = map(json.loads, capsys.readouterr().err.splitlines())
    assert (opened["event"], committed["sequence"]) == ("session.opened", opened["sequence"] + 1)
    assert not [*tmp_path.iterdir()]


def test_an_error_reaches_standard_error_without_any_set_up():
    program = (
        "import graphlife, torch\n"
        "assert not torch.cuda.is_initialized()\n"
        "try:\n"
        "    with graphlife.CaptureSession('boot', device='cpu'): raise KeyError('lost')\n"
        "except KeyError: pass\n"
    )
    done = python("-c", program, env={"RANK": "5"}, timeout=120)
    assert done.stdout == ""
    assert done.stderr.endswith(
        "graphlife error session.failed: [rank 5] 'boot' failed with KeyError: 'lost'\n"
    )

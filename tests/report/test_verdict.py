"""The verdict on the logs of real boots."""

import contextlib
import json
import logging
import time

import pytest
import torch
import torch.distributed as dist

from graphlife import CaptureAborted, GraphlifeError
from graphlife.core import processes
from graphlife.engine.features import CHECK, FeatureSet
from graphlife.testing import inject
from tests.support.boots import boot, die, failing_boot, logging_to, print_to, report
from tests.support.helpers import SHORT, communicator, part, python, read_events, session, wait_for
from tests.support.monitoring import until


def test_a_good_boot(run, tmp_path):
    run(3, env=logging_to(tmp_path))(boot)
    found = report(tmp_path)
    evidence = "0 replays recorded. Ranks 0-2 closed all sessions."
    assert found.lines[:2] == [f"OK: nothing is wrong on ranks 0-2. {evidence}", ""]
    assert found.graphlife_report == 1 and (found.waits, found.warnings) == ([], [])
    owners = {row["owner"]: row for row in found.owners}
    assert [owners[name]["graphs"] for name in ("boot", "boot/target", "boot/draft")] == [0, 2, 2]

    def taken_by_the_draft(rank):
        """The driver's share of a graph may differ between ranks."""
        logged = [e for e in read_events(tmp_path, rank) if e["event"] == "resource.recorded"]
        own = [e for e in logged if e["session"] == "boot/draft" and e["kind"] != "pinned"]
        return sum(e["nbytes"] for e in own)

    draft, most = owners["boot/draft"], max(map(taken_by_the_draft, range(3)))
    assert (draft["states"], draft["peak_bytes"], draft["held_bytes"]) == (["closed"], most, 0)
    assert 0 < draft["capture_seconds"] < draft["open_seconds"] < owners["boot"]["open_seconds"]
    assert len(found.graphs) == 4 and all(row["nodes"] for row in found.graphs)
    counts = {row["kind"]: (row["recorded"], row["held"]) for row in found.resources}
    assert (counts["graph"], counts["workspace"]) == ((4, 0), (2, 0))
    assert "by mode" not in found.text and len(found.modes) == 2
    assert all(word in found.text for word in ("Owners", "boot/draft", "decode/32", "channel"))


def test_a_failing_rank(run, tmp_path):
    run(3, env=logging_to(tmp_path))(lambda me: failing_boot(me, rank=2))
    found = report(tmp_path)
    assert found.lines[0] == (
        "ERROR: rank 2 failed in 'boot/draft', capturing graph 'decode/64', with "
        "OutOfMemoryError: CUDA out of memory"
    )
    assert "output of rank 2" in found.lines[1] and "smaller batches" in found.lines[1]
    assert found.blame == [("error", 2)]


@pytest.mark.parametrize(("step", "where"), [("capture.end", "capture"), ("ballot.read", "vote")])
def test_a_killed_rank(run, tmp_path, step, where):
    """In the second case it has voted, so its peers commit, and miss it as they close."""

    @run(3, env=logging_to(tmp_path), may_die=[1], leaks=True)
    def _(me):
        reduce, x = communicator(me), part(me)
        with contextlib.suppress(GraphlifeError), contextlib.ExitStack() as faults:
            with session(me, timeout=SHORT) as owner:
                reduce.warmup()
                faults.enter_context(inject(step, die, rank=1))
                with owner.capture("decode"):
                    reduce.all_reduce(x)
            owner.close()

    found, pid = report(tmp_path), read_events(tmp_path, 1)[0]["pid"]
    assert "rank 1 " in found.lines[0] and f"in the {where} o" in found.lines[0]
    assert "it died" in found.lines[0] and f"--pid {pid}" in found.lines[1]
    assert [rank for _, rank in found.blame] == [1, 0] and found.blame[1][0] == "leak"
    assert "ranks 0, 2 are keeping channel" in found.problems[1]["text"]
    if where == "capture":
        assert found.lines[2].startswith("Waiting: ranks 0, 2 waited 3.")
        assert found.lines[2].endswith("for rank 1 in the commit of 'boot'.")


@pytest.mark.cpu
@pytest.mark.parametrize("victim", [0, 1], ids=["the store's host", "a peer in a collective"])
def test_a_killed_rank_comes_before_the_errors_that_its_death_causes(run, tmp_path, victim):
    @run(2, env=logging_to(tmp_path), may_die=[victim])
    def _(me):
        with contextlib.suppress(RuntimeError), session(me, timeout=SHORT):
            dist.barrier()
            if me.rank == victim:
                die()
            if victim:
                dist.barrier()

    found = report(tmp_path)
    assert found.lines[0].startswith(f"UNFINISHED: the log of rank {victim} ends in 'boot'")
    assert found.blame[1:] == [("error", 0) if victim else ("store", None)]


@pytest.mark.cpu
@pytest.mark.parametrize("stall", ["60", "off"])
def test_a_rank_that_is_killed_after_its_boot_is_named_or_without_a_monitor_is_noted(
    run, tmp_path, stall
):
    @run(2, env=logging_to(tmp_path) | {"GRAPHLIFE_STALL": stall}, may_die=[1])
    def _(me):
        x = torch.ones(64)
        with session(me) as owner, owner.capture("decode"):
            x.add_(1)
        dist.barrier()
        if me.rank:
            die()
        pid = until(lambda: read_events(tmp_path, 1))[0]["pid"]
        until(lambda: processes.has_ended(processes.this_process()[0], pid))
        owner.close()

    found = report(tmp_path)
    if stall == "off":
        (note,) = found.notes
        assert found.ok and note.startswith("The end of 'boot' was not seen on rank 1:")
    else:
        assert found.lines[0].startswith("DIED: rank 1 has died: ranks 0 and 1 have launched")


def test_a_manifest_mismatch(run, tmp_path):
    @run(3, env=logging_to(tmp_path))
    def _(me):
        with pytest.raises(CaptureAborted):
            boot(me, sizes=(64, 16 if me.rank == 1 else 32))

    found = report(tmp_path)
    assert found.lines[0].startswith("MISMATCH: rank 1 is the odd one out. In 'boot/target'")
    assert "rank 0 has graph 'decode/32' and rank 1 has graph 'decode/16'" in found.lines[0]
    assert found.blame == [("mismatch", 1)]


def test_a_dangling_pointer(run, tmp_path):
    @run(3, env=logging_to(tmp_path))
    def _(me):
        x = torch.ones(64, device=me.device)
        with pytest.raises(CaptureAborted), session(me) as owner:
            with owner.capture("decode"):
                x.add_(1)
            if me.rank == 1:
                x.resize_(1 << 20)

    found = report(tmp_path)
    assert found.lines[0].startswith("DANGLING: on rank 1, graph 'decode' of 'boot' points at")
    assert "has been resized" in found.lines[0] and found.blame == [("dangling", 1)]


@pytest.mark.parametrize("leak", ["a tensor", "a session", "a resource"])
def test_a_leak(run, tmp_path, leak):
    @run(2, env=logging_to(tmp_path), leaks=True)
    def _(me):
        x, kept, is_culprit = torch.ones(64, device=me.device), [], me.rank == 1
        with session(me, disposable=leak == "a tensor") as owner, owner.capture("decode"):
            kept += [x + 1] * is_culprit
            owner.defer("the handle", lambda: 1 / (leak != "a resource" or not is_culprit))
        with contextlib.suppress(GraphlifeError):
            if leak != "a session" or not is_culprit:
                owner.close()
        del owner

    found = report(tmp_path)
    assert found.blame == [("leak", 1)]
    assert found.lines[0].startswith(
        {
            "a tensor": "LEAK: on rank 1, 256 bytes did not come back from graph 'decode' of",
            "a session": "LEAK: rank 1 never closed 'boot', which holds 3 resources",
            "a resource": "LEAK: rank 1 is keeping deferred 'the handle' of 'boot'",
        }[leak]
    )


@pytest.mark.cpu
def test_what_a_later_close_releases_is_no_leak_and_a_warning_is_no_problem(run, tmp_path):
    @run(env=logging_to(tmp_path))
    def _(me):
        divisors, state = [1, 0], {"table": torch.ones(4)}
        with session(me) as owner, owner.capture("decode"):
            state["table"].add_(1)
            owner.defer("the handle", lambda: 1 / divisors.pop())
        state["table"] = torch.ones(4)
        owner.verify()
        with pytest.raises(GraphlifeError):
            owner.close()
        owner.close()

    found = report(tmp_path)
    assert found.ok and found.lines[1].startswith("Warning: on rank 0, graph 'decode' of 'boot'")


@pytest.mark.cpu
def test_a_boot_that_hangs_right_now(run, tmp_path):
    def has_voted(rank):
        return read_events(tmp_path, rank)[-1]["event"] == "vote.cast"

    @run(3, env=logging_to(tmp_path))
    def reports(me):
        found = None
        with session(me) as owner:
            dist.barrier()
            with owner.capture("decode"):
                deadline = time.monotonic() + 60
                while me.rank == 2 and not (has_voted(0) and has_voted(1)):
                    assert time.monotonic() < deadline
                    time.sleep(0.02)
                found = report(tmp_path) if me.rank == 2 else None
        owner.close()
        return found

    assert reports[2].lines[0] == (
        "ABSENT: rank 2 has not reached the commit of 'boot': its log ends in the capture of "
        "graph 'decode' of 'boot', so it died, hangs or is at work."
    )
    assert reports[2].lines[2] == "Waiting: ranks 0, 1 wait for rank 2 in the commit of 'boot'."
    assert report(tmp_path).ok


@pytest.mark.cpu
def test_a_slow_rank_is_not_called_dead(run, tmp_path):
    @run(2, env=logging_to(tmp_path))
    def _(me):
        with pytest.raises(CaptureAborted), session(me, timeout=1) as slow, slow.capture("decode"):
            if me.rank == 1:
                wait_for(tmp_path / "gave up")
        (tmp_path / "gave up").touch()

    found = report(tmp_path)
    assert found.blame == [("absent", 1)] and "raise the timeout" in found.lines[1]
    assert found.lines[0].endswith("in the capture of graph 'decode' of 'boot', and went on later.")


@pytest.mark.cpu
def test_ranks_that_wait_in_different_sessions(run, tmp_path):
    @run(2, env=logging_to(tmp_path))
    def _(me):
        with pytest.raises(CaptureAborted), session(me, f"boot {me.rank}", timeout=1):
            pass

    assert "by the same names" in report(tmp_path).text
    for rank in range(2):
        opened, cast, *_ = read_events(tmp_path, rank)
        (tmp_path / f"rank-{rank}.jsonl").write_text(f"{json.dumps(opened)}\n{json.dumps(cast)}\n")
    assert report(tmp_path).lines[0] == (
        "MISMATCH: the ranks wait for one another: rank 0 in the commit of 'boot 0', and rank 1 "
        "in the commit of 'boot 1'."
    )


@pytest.mark.cpu
def test_a_servers_plain_output_is_enough_for_a_verdict(run, tmp_path):
    @run(2)
    def _(me):
        print_to(tmp_path / "server.log", "\x1b[36m(Worker pid=7)\x1b[0m %(message)s")
        try:
            with inject("vote", rank=1), session(me):
                pass
        except RuntimeError:
            logging.getLogger("graphlife").exception("the engine's own words")

    found = report(tmp_path)
    assert found.lines[0].startswith("ERROR: rank 1 failed in 'boot' with InjectedFault: injected")
    assert found.blame == [("error", 1)] and "set GRAPHLIFE_LOG_DIR" in found.notes[0]
    lines = (tmp_path / "server.log").read_text().splitlines(keepends=True)
    (tmp_path / "server.log").write_text("".join(line for line in lines if "[rank 0]" in line))
    assert report(tmp_path).blame == [("error", 1)]


def test_the_demos_only_problem_is_the_planned_one_and_a_report_needs_no_torch(tmp_path):
    demo = python("-m", "graphlife", "demo", "--device", "cpu", env=logging_to("-"))
    words = "-X", "importtime", "-m", "graphlife", "report", "--json", "-"
    done = python(*words, input=demo.stderr, status=1)
    (problem,) = json.loads(done.stdout)["problems"]
    assert problem["rank"] == 1 and "goes wrong on purpose" in problem["text"]
    assert " msgspec\n" in done.stderr and " torch\n" not in done.stderr


@pytest.mark.cpu
def test_what_an_engine_leaves_unchecked_is_noted(run, tmp_path):
    @run(env=logging_to(tmp_path))
    def _(me):
        features = FeatureSet("engine 1.0", False, [CHECK])
        features.switch_off(CHECK, "a stage cannot wait")
        features.log(logging.getLogger(__name__))

    assert "The check against eager is off: a stage cannot wait." in report(tmp_path).notes

"""Real logs, after what happens to logs."""

import codecs
import gzip
import itertools
import json
import random
import re

import pytest

from tests.support.boots import command, report
from tests.support.logs import FAILED, HOSTILE, WEEK, essence, server_log, shifted, text_of, write

ENCODINGS = {
    "plain": str.encode,
    "CRLF and a mark": lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bad bytes": lambda text: text.encode().replace(b"INFO", b"\xff\xfe\xc3"),
    "one line for two": lambda text: text.replace(
        '\nINFO {"other": 1}\nCapturing:  5%|▌ \r', "", 9
    ).encode(),
    "coloured within": lambda text: text.replace('"time"', '\x1b[34m"time"\x1b[0m').encode(),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_a_servers_log_gives_the_report_of_the_ranks_own(logs, tmp_path, encode):
    expected = report(write(tmp_path, logs("failed")))
    (tmp_path / "pasted").write_bytes(encode(server_log(logs("failed"))))
    found = report(tmp_path / "pasted")
    assert essence(found) == essence(expected) and found.lines[0].startswith(FAILED)
    (skipped,) = found.skipped
    assert skipped.endswith("lines of other output") and f"Skipped: {skipped}" in found.lines


def test_a_mark_before_the_first_event_and_keys_in_another_order(logs, tmp_path):
    for rank, log in enumerate(logs("good")):
        text = "".join(f"{json.dumps(event, sort_keys=bool(rank))}\r\n" for event in log)
        (tmp_path / f"rank-{rank}.jsonl").write_text(text, "utf-8-sig")
    found = report(tmp_path)
    assert found.ok and found.skipped == [] and len(found.ranks) == 3


def test_copies_rotated_parts_and_folders_for_each_host(logs, tmp_path):
    expected = report(write(tmp_path, logs("failed")))
    first, second, _ = logs("failed")
    (tmp_path / "server.log").write_text(server_log([first, second]))
    (tmp_path / "rank-1.jsonl").write_text(text_of(second[30:]))
    (tmp_path / "rank-1.jsonl.1.gz").write_bytes(gzip.compress(text_of(second[:30]).encode()))
    (tmp_path / "host-b").mkdir()
    (tmp_path / "rank-2.jsonl").rename(tmp_path / "host-b" / "rank-2.jsonl")
    (tmp_path / "notes.txt").write_text("graphlife was on\n")
    found = report(tmp_path, tmp_path / "rank-0.jsonl")
    assert essence(found) == essence(expected) and found.ranks == expected.ranks
    assert f"{tmp_path}/notes.txt: all, since it has no events" in found.skipped


@pytest.mark.parametrize("name", ["good", "failed"])
def test_a_last_line_that_is_cut_off(logs, tmp_path, name):
    """The good boot is still serving, so its last line is its commit."""
    names = [event["event"] for event in logs(name)[2]]
    end = len(names) - names[::-1].index("session.committed") if name == "good" else len(names)
    write(tmp_path, [log[:end] for log in logs(name)])
    (tmp_path / "rank-2.jsonl").write_text(text_of(logs(name)[2][:end])[:-40])
    found = report(tmp_path)
    assert found.lines[0].startswith("OK" if name == "good" else FAILED)
    assert found.skipped == [
        f"{tmp_path}/rank-2.jsonl: 1 event cut off or damaged, from line {end}"
    ]


def test_an_archive_that_is_cut_off_gives_what_it_has(logs, tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(server_log(logs("failed")).encode())[:-30])
    found = report(tmp_path / "log.gz")
    assert found.lines[0].startswith(FAILED) and "the archive is cut off" in found.skipped[0]


def test_lost_lines_are_counted_and_make_up_no_problem(logs, tmp_path):
    first, *others = logs("good")
    lost = {"capture.finished", "resource.released", "session.opened"}
    left = [event for event in first if event["event"] not in lost]
    found = report(write(tmp_path, [left, *others]))
    assert found.ok and found.skipped == [
        f"rank 0: {len(first) - len(left)} events not in these logs"
    ]


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize("name", ["good", "failed", "killed"])
def test_a_missing_rank(logs, tmp_path, name, missing):
    found = report(write(tmp_path, [log * (r != missing) for r, log in enumerate(logs(name))]))
    assert found.blame == {"good": [], "failed": [("error", 1)], "killed": [("absent", 1)]}[name]
    assert found.skipped == [f"rank {missing}: no log"]
    assert ("out of memory" in found.lines[0]) == (name == "failed")
    assert ("it has no log" in found.lines[0]) == ((name, missing) == ("killed", 1))


@pytest.mark.parametrize("skew", [-7200, 7200])
@pytest.mark.parametrize("name", ["good", "failed", "killed"])
def test_skewed_clocks(logs, tmp_path, name, skew):
    expected = report(write(tmp_path, logs(name)))
    found = report(write(tmp_path, shifted(logs(name), 0, skew, 0)))
    assert (found.lines[0], found.blame) == (expected.lines[0], expected.blame)
    assert len(found.runs) == 1 and found.runs[0]["seconds"] < 60
    assert found.ranks[1]["clock_ahead"] == pytest.approx(skew, abs=1)
    assert f"The clock of rank 1 is 2.0 h {'ahead' if skew > 0 else 'behind'}" in found.notes[-1]


@pytest.mark.parametrize("skew", [0, -7200, 7200])
def test_several_runs_with_the_same_pids(logs, tmp_path, skew):
    """As a container that is restarted leaves them."""
    runs = []
    for number, name in enumerate(["killed", "failed", "killed again", "good"]):
        by = 1e9 + 20 * number - logs(name)[0][0]["time"]
        run = shifted(logs(name), by, by + skew, by)
        runs.append([[{**event, "pid": 7} for event in log] for log in run])
    found = report(write(tmp_path, *runs))
    assert found.ok and found.run == 4 and "3 other runs" in found.skipped[0]
    assert [row["ranks"] for row in found.runs] == [[0, 1, 2]] * 4
    blames = [report(tmp_path, "--run", number).blame for number in (1, 2, 3)]
    assert blames == [[("absent", 1)], [("error", 1)], [("absent", 1)]]
    assert "no run 5. Pass 1 to 4" in command(tmp_path, "--run", 5).err


def test_a_replica_that_failed_beside_the_last_run_is_the_one_shown(logs, tmp_path):
    start = min(log[0]["time"] for log in logs("failed"))
    good = starting_at(logs("good"), (start + max(log[-1]["time"] for log in logs("failed"))) / 2)
    launcher = {**logs("failed")[0][0], "event": "nccl.configured", "process": "launcher"}
    launcher |= {"time": launcher["time"] - 30, "level": "warning", "message": "too late"}
    found = report(write(tmp_path, [[launcher], [], []], logs("failed"), good))
    assert (found.run, len(found.runs)) == (1, 2) and found.lines[0].startswith(FAILED)
    assert [(each["run"], each["ok"]) for each in found.replicas] == [(2, True)]


def starting_at(run, time):
    return shifted(run, *[time - min(log[0]["time"] for log in run)] * len(run))


def test_replicas_are_all_reported_and_last_weeks_failure_is_not(logs, tmp_path):
    first = starting_at(logs("good"), 1e9)
    second = starting_at(logs("good again"), (1e9 + max(log[-1]["time"] for log in first)) / 2)
    write(tmp_path, starting_at(logs("failed"), 1e9 - WEEK), first, second)
    found = report(tmp_path, "--html", tmp_path / "page.html")
    assert found.lines[0] == "OK: nothing is wrong in any of 2 replicas."
    assert found.skipped[-1] == "1 other run; choose one with --run"
    for shown, run in zip([vars(found), *found.replicas], [first, second], strict=True):
        assert [row["pid"] for row in shown["ranks"]] == [log[0]["pid"] for log in run]
    assert "Replica in run 3, OK: nothing is wrong on ranks 0-2." in found.lines
    assert found.text.count("\nOwners") == 2
    assert (tmp_path / "page.html").read_text().count("<h2>Owners</h2>") == 2
    assert report(tmp_path, "--run", 3).replicas == []


def serving_and_then(run, *more):
    """The logs up to the commit, and further events of each rank."""
    cut = [[event for event in log if event["time"] <= committed_at(log)] for log in run]
    return [
        [*log, *(log[-1] | each | {"sequence": len(log) + n} for n, each in enumerate(more))]
        for log in cut
    ]


def committed_at(log):
    return max(event["time"] for event in log if event["event"] == "session.committed")


@pytest.mark.parametrize(("pause", "is_ok"), [(600, False), (WEEK, True)])
def test_a_later_boot_does_not_hide_a_failed_replica_that_may_serve(logs, tmp_path, pause, is_ok):
    wrong = {"event": "graph.diverged", "level": "warning", "message": "graph 'a' differs."}
    later = starting_at(logs("good again"), logs("good")[0][-1]["time"] + pause)
    found = report(write(tmp_path, serving_and_then(logs("good"), wrong), later))
    assert found.ok == is_ok and any("pass --run 2" in note for note in found.notes) != is_ok


def test_a_printed_finding_that_the_engine_has_dealt_with_is_no_problem(logs, tmp_path):
    stale = {"event": "audit.finding", "level": "error", "message": "graph 'a' points at 'w'."}
    dropped = {"event": "adapter.dropped", "level": "warning", "message": "dropping 3 graphs."}
    (tmp_path / "output").write_text(f"graphlife error audit.finding: [rank 0] {stale['message']}")
    assert report(write(tmp_path, serving_and_then(logs("good"), stale, dropped))).ok


def test_a_later_process_that_captures_nothing_does_not_hide_a_failure(logs, tmp_path):
    last = max(itertools.chain(*logs("failed")), key=lambda event: event["time"])
    idle = {**last, "event": "watch.finished", "time": last["time"] + 9, "rank": 0, "sequence": 0}
    found = report(write(tmp_path, logs("failed"), [[idle | {"process": "helper"}], [], []]))
    assert found.lines[0].startswith(FAILED)


def test_events_and_fields_of_a_later_release_are_passed_over(logs, tmp_path):
    later = [[{**event, "colour": [1]} for event in log] for log in logs("good")]
    later[0].append({**later[0][-1], "event": "moon.rose", "sequence": len(later[0])})
    found = report(write(tmp_path, later))
    assert found.ok and found.skipped == []


def test_no_damage_to_a_field_is_a_crash(logs, tmp_path):
    rolls, junk = random.Random(0), [None, -1, 0, 1e308, 1 << 80, "", "/", [], [9], {}, True, 1.5]
    for name in 15 * ["good", "failed", "killed"]:
        run = [[dict(event) for event in log if rolls.random() > 0.1] for log in logs(name)]
        for event in rolls.choices([*itertools.chain(*run)], k=40):
            event[rolls.choice(sorted(event.keys() - {"graphlife"}))] = rolls.choice(junk)
        outputs = "--html", tmp_path / "page.html", "--trace", tmp_path / "trace.json"
        done = command(write(tmp_path, run), *outputs)
        assert done.status in (0, 1) or re.search("no events|nothing wrong, but", done.err)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "there are no events in .*log. Start the program with GRAPHLIFE_LOG_DIR"),
        (b"INFO up\n{}\n[1]\n" + b'{"graphlife": ' + b"[" * 100_000, "there are no events"),
        (bytes(range(256)) * 99, "there are no events"),
        (b'{"graphlife": 2, "time": "noon"}', "line 1 of .* has log format 2.*Upgrade graphlife"),
        (None, "cannot read .*log: No such file"),
    ],
    ids=["empty", "other", "binary", "newer", "missing"],
)
def test_what_cannot_be_reported_gets_one_line(tmp_path, content, message):
    if content is not None:
        (tmp_path / "log").write_bytes(content)
    done = command(tmp_path / "log")
    assert (done.status, done.out) == (2, "") and re.fullmatch(
        f"graphlife: {message}.*\n", done.err
    )


def test_an_empty_folder_and_outputs_that_cannot_be_written(logs, tmp_path):
    assert "holds no logs" in command(tmp_path).err
    files = sorted(write(tmp_path, logs("good")).iterdir())
    done = command("--html", *files)
    assert done.status == 2 and "would be overwritten" in done.err
    assert files[0].read_text() == text_of(logs("good")[0])
    assert "No space left" in command(tmp_path, "--trace", "/dev/full").err


def test_names_and_errors_stay_text_in_the_terminal(logs, tmp_path):
    found = report(write(tmp_path, logs("hostile")))
    spelt = r"[red]<b>x</b>\x1b[2J\x9b\u202e\udc80:smile:\nOK: all is well"
    assert found.lines[0].endswith(f"RuntimeError: {spelt}") and f"  {spelt}/draft " in found.text
    assert all(line.isprintable() and not line.startswith("OK") for line in found.lines)
    assert found.problems[0]["session"] == f"{HOSTILE}/draft"
    assert command(tmp_path, "--json").out.isascii()


def test_the_trace_has_each_rank_with_its_spans_nested_and_its_memory(logs, tmp_path):
    command(write(tmp_path, shifted(logs("failed"), 0, 0, 900)), "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    assert [name.split(" on ")[0] for name in names.values()] == ["rank 0", "rank 1", "rank 2"]
    for pid in names:
        spans = [event for event in events if (event["pid"], event["ph"]) == (pid, "X")]
        times = [(span["ts"], span["ts"] + span["dur"]) for span in spans]
        assert (
            times[0][0] >= 0 and times[-1][1] < 60e6 and times == sorted(times, key=lambda t: t[0])
        )
        assert all(a[1] <= b[0] or b[1] <= a[1] for a, b in itertools.combinations(times, 2))
        captures = [span["args"]["outcome"] for span in spans if span["cat"] == "capture"]
        assert captures == ["finished"] * 2 + (["failed"] if pid == 2 else ["finished"] * 2)
        counters = (event for event in events if (event["pid"], event["ph"]) == (pid, "C"))
        levels = [event["args"]["bytes"] for event in counters if event["name"] == "boot/draft"]
        assert max(levels) > 0 == levels[-1]

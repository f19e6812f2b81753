"""Real logs, as collectors wrap them and as people pack them."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import os
import re
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest
from xopen import xopen

from graphlife.report import files, reading
from tests.support.boots import command, report
from tests.support.logs import FAILED, WEEK, essence, server_log, shifted, text_of, write

PRINTED = "graphlife error session.failed: [rank 1] 'boot' failed with OSError: no \"a\\b\", or c"


def joined(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def docker(lines):
    return [json.dumps({"log": f"{line}\n", "stream": "stderr"}) for line in lines]


def table(lines, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(("12:00", line, "pod") for line in lines)
    return text.getvalue().encode()


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def parsed(lines):
    """As from a collector that parses JSON, and sorts its keys."""
    events = (json.loads(line[line.index('{"g') : line.rindex("}") + 1]) for line in lines)
    return [{"payload": dict(sorted(event.items())), "pod": "a"} for event in events]


def zipped(members, **options):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, **options) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return data.getvalue()


def tarred(members, age=0):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), int(time.time()) - age
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def zstd(content):
    data = io.BytesIO()
    with xopen(data, "wb", format="zst", threads=0) as file:
        file.write(content)
    return data.getvalue()


WRAPPED = {
    "Docker": lambda lines: joined(docker(lines)),
    "Docker's record in another": lambda lines: joined(docker(docker(lines))),
    "journald": lambda lines: joined(compact({"MESSAGE": line, "_PID": ""}) for line in lines),
    "journald's bytes": lambda lines: joined(compact({"MESSAGE": [*x.encode()]}) for x in lines),
    "CRI": lambda lines: joined(f"2026-01-01T00:00:00Z stderr F {line}" for line in lines),
    "an indented export": lambda lines: json.dumps([{"m": x} for x in lines], indent=1).encode(),
    "an export in one line": lambda lines: compact({"events": lines}).encode(),
}
FORMS = WRAPPED | {
    "CSV": table,
    "CSV with semicolons": lambda lines: table(lines, ";"),
    "a CSV of Docker's records": lambda lines: table(docker(lines)),
    "parsed": lambda lines: joined(map(compact, parsed(lines))),
    "parsed, in one line": lambda lines: compact(parsed(lines)).encode(),
    "numbers with a point": lambda lines: joined(
        compact(json.loads(compact(record), parse_int=float)) for record in parsed(lines)
    ),
    "pasted from a page": lambda lines: joined(line.replace(" ", "\xa0") for line in lines),
    "newest first": lambda lines: joined(lines[::-1]),
    "each line twice": lambda lines: joined(sorted(2 * lines)),
    "copytruncate": lambda lines: bytes(3 << 20) + joined(lines),
    "a long prompt": lambda lines: joined(["x" * 5_000_000, *lines]),
    "CR alone": lambda lines: "\r".join(lines).encode(),
    "xz": lambda lines: lzma.compress(joined(lines)),
    "bzip2": lambda lines: bz2.compress(joined(lines)),
    "zstd": lambda lines: zstd(joined(lines)),
    "zip": lambda lines: zipped({"b": joined(lines[:50]), "a": joined(lines[50:]), "c/": b""}),
    "two archives in one file": lambda lines: b"".join(
        gzip.compress(tarred({"log": joined(part)})) for part in (lines[:9], lines[9:])
    ),
    "a tar.gz in a zip, of a rotated log": lambda lines: zipped(
        {"in": gzip.compress(tarred({"../../log.1": gzip.compress(joined(lines))}))}
    ),
}


def lines_of(run):
    lines = server_log(run).replace("\r", "").splitlines()
    return [line for line in lines if "graphlife" in line]


@pytest.fixture
def beside_last_weeks(logs, tmp_path):
    """Writes a file, deep in a folder that also has the logs of an older, good run."""

    def put(content, name="server.log-20260101"):
        (place := tmp_path / "logs" / "attempt_0" / "1").mkdir(parents=True)
        write(tmp_path / "logs", shifted(logs("good again"), *[-WEEK] * 3))
        (place / name).write_bytes(content)
        return tmp_path / "logs"

    return put


@pytest.mark.parametrize("name", ["good", "failed"])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_gives_the_clean_logs_report(logs, beside_last_weeks, tmp_path, name, form):
    expected = report(write(tmp_path, logs(name)))
    found = report(beside_last_weeks(form(lines_of(logs(name)))))
    assert essence(found)[1:] == essence(expected)[1:] and found.ranks == expected.ranks
    assert found.lines[0] == expected.lines[0]
    assert found.skipped[-1].startswith("1 other run") and "damaged" not in str(found.skipped)


@pytest.mark.parametrize("form", [*WRAPPED.values(), table], ids=[*WRAPPED, "CSV"])
def test_an_error_that_was_only_printed_is_found_in_each_form(beside_last_weeks, form):
    found = report(beside_last_weeks(form([f"\x1b[31m(Worker)\x1b[0m {PRINTED}"])))
    assert found.lines[0] == "ERROR: rank 1 failed in 'boot' with " + PRINTED.partition("with ")[2]


def test_an_archive_keeps_the_age_of_a_printed_error(logs, tmp_path):
    events = text_of(event for log in logs("good") for event in log).encode()
    for age, is_ok in ((WEEK, True), (-60, False)):
        (tmp_path / "logs.tar").write_bytes(tarred({"a": events, "b": PRINTED.encode()}, age))
        assert report(tmp_path / "logs.tar").ok == is_ok


def test_an_archive_on_standard_input(logs):
    words = sys.executable, "-m", "graphlife", "report", "-"
    data = gzip.compress(tarred({"log": joined(lines_of(logs("failed")))}))
    done = subprocess.run(words, input=data, capture_output=True, timeout=60)
    assert done.returncode == 1 and done.stdout.decode().startswith(FAILED)


def test_every_file_without_events_is_named_and_none_is_waited_for(logs, beside_last_weeks):
    folder = beside_last_weeks(b"\x89PNG\0\0", "picture.png")
    os.mkfifo(folder / "pipe")
    (folder / "dangling").symlink_to("absent")
    (folder / "loop").symlink_to(folder)
    (folder / "was-unpacked.gz").write_text("INFO up\n")
    found = report(folder)
    assert found.ok and found.skipped == [
        f"{folder}/attempt_0/1/picture.png: all, since it has no events",
        f"{folder}/dangling: all, since it is no regular file",
        f"{folder}/pipe: all, since it is no regular file",
        f"{folder}/was-unpacked.gz: all, since it has no events",
    ]


def locked(content):
    """Sets the flag by which a zip's member asks for a password."""
    data = bytearray(zipped({"log": content}))
    data[data.index(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


def behind_another_member(lines):
    """The log's header is the third block of 512 bytes."""
    return tarred({"first": b"x", "log": joined(lines)})


def in_columns(lines):
    events = [record["payload"] for record in parsed(lines)]
    writer = csv.DictWriter(text := io.StringIO(), sorted({*itertools.chain(*events)}))
    writer.writeheader()
    writer.writerows(events)
    return text.getvalue().encode()


UNREADABLE = {
    "cut": (lambda lines: behind_another_member(lines)[:1100], "cut: the archive is cut off"),
    "halved": (lambda lines: behind_another_member(lines)[:1024], "it has no end mark"),
    "spoilt": (lambda lines: behind_another_member(lines).replace(b"log\0", b"\0ops"), "checksum"),
    "columns": (in_columns, "columns has events from line 1 on, and none can be read"),
    "log.gz": (lambda lines: gzip.compress(joined(lines))[:40], "log.gz: the archive is cut off"),
    "log.xz": (lambda lines: lzma.compress(joined(lines))[:90], "log.xz: the archive is cut off"),
    "a.zip": (lambda lines: zipped({"log": joined(lines)})[:-90], "a.zip is cut off, or packed"),
    "b.zip": (lambda lines: locked(joined(lines)), "b.zip/log: .*password"),
    "log.7z": (lambda lines: b"7z\xbc\xaf\x27\x1c", "log.7z is .* packed in an unknown way"),
    "indented": (lambda lines: json.dumps(parsed(lines), indent=1).encode(), "none can be read"),
    "reprs": (lambda lines: joined(map(repr, parsed(lines))), "reprs has a warning or an error"),
    "syslog": (lambda lines: joined(line[:150] for line in lines), "an error that is cut off"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_failure_that_cannot_be_read_is_never_ok(logs, beside_last_weeks, name):
    form, cause = UNREADABLE[name]
    done = command(beside_last_weeks(form(lines_of(logs("failed"))), name))
    assert (done.status, done.out) == (2, "") and re.search(cause, done.err), done.err


def test_a_broken_link_to_a_log_is_never_ok(beside_last_weeks):
    ((folder := beside_last_weeks(b"")) / "today.jsonl").symlink_to("absent")
    assert "today.jsonl is a broken link" in command(folder).err


def test_a_long_record_that_is_cut_off_gives_what_it_has(logs, beside_last_weeks):
    record = json.dumps({"log": joined(100 * lines_of(logs("failed"))).decode()})
    assert report(beside_last_weeks(record[:-50].encode())).lines[0].startswith(FAILED)


def test_a_wrong_graph_that_was_only_printed_is_a_problem(beside_last_weeks):
    warning = b"graphlife warning graph.diverged: [rank 0] graph 'a' of 'boot' differs."
    assert report(beside_last_weeks(warning)).blame == [("diverged", 0)]


def packed_again(times):
    return gzip.compress(packed_again(times - 1)) if times else b"text"


def sparse(path):
    with path.open("wb") as file:
        file.truncate(files.MOST_BYTES + 1)


TOO_MUCH = {
    "10 GiB of lines": (lambda: gzip.compress(b"\n" * (1 << 20)) * 10_000, "unpacks to over 1.0"),
    "layers": (lambda: packed_again(files.MOST_LAYERS + 1), "is packed over 6 times"),
    "members": (lambda: zipped(dict.fromkeys(map(str, range(10_001)), b"")), "over 10,000 files"),
    "a line": (lambda: b"\ngraphlife" + b"x" * reading.LONGEST_LINE, "line 2 of .* over 67,108"),
}


@pytest.mark.parametrize("name", [*TOO_MUCH, "a file", "an endless pipe"])
def test_input_past_a_limit_is_refused_and_leaves_nothing(tmp_path, monkeypatch, name):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    path, cause = tmp_path / "log", "has over 8.0 GiB"
    if name in TOO_MUCH:
        make, cause = TOO_MUCH[name]
        path.write_bytes(make())
    elif name == "a file":
        sparse(path)
    else:
        path, cause = "/dev/zero", "unpacks to over 1.0 GiB"
    done = command(path)
    assert done.status == 2 and re.search(f"{cause}.*which is the limit", done.err), done.err
    assert [*scratch.iterdir()] == []


def test_an_earlier_page_in_the_folder_is_replaced_and_an_archive_is_not(logs, tmp_path):
    write(tmp_path, logs("failed"))
    for _ in range(2):
        outputs = "--html", tmp_path / "boot.html", "--trace", tmp_path / "boot.json"
        assert report(tmp_path, *outputs).lines[0].startswith(FAILED)
    (archive := tmp_path / "old.zip").write_bytes(zipped({"a": joined(lines_of(logs("good")))}))
    assert "would be overwritten" in command(tmp_path, "--html", archive).err


def test_a_file_that_is_passed_as_input_is_never_overwritten(logs, tmp_path):
    (export := write(tmp_path, logs("failed")) / "export").write_text("in an unknown form")
    assert "would be overwritten" in command(tmp_path, export, "--html", export).err
    assert export.read_text() == "in an unknown form"

"""Boots of an engine's size: the report groups their graphs, and what is wrong with them."""

import contextlib
import functools
import json
import re

import pytest
import torch

from graphlife import CaptureAborted, testing
from tests.support.boots import (
    LAYERS,
    SIZES,
    engine_boot,
    failing_boot,
    logging_to,
    print_to,
    report,
)
from tests.support.helpers import read_events, session

pytestmark = pytest.mark.cpu

TWO_SCREENS = 60
EVERY_GRAPH = "1,683 piecewise of sizes 1-512, 35 full of sizes 1-256."


def rows(found, title):
    """The cells of a table for people, with its header."""
    (table,) = (part for part in found.text.split("\n\n") if part.startswith(title))
    return [re.split(r"\s{2,}", line.strip()) for line in table.splitlines()[1:]]


def modes(found):
    return {(row["owner"], row["mode"]): row for row in found.modes}


def fits(found):
    """On a terminal of 120 columns, where sentences wrap."""
    return sum(1 + len(line) // 120 for line in found.lines) <= TWO_SCREENS


def rewrite(source, folder, change):
    for rank in range(2):
        events = read_events(source, rank)
        for event in events:
            change(event)
        (folder / f"rank-{rank}.jsonl").write_text("".join(f"{json.dumps(e)}\n" for e in events))
    return folder


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    testing.run_ranks(engine_boot, 2, env=logging_to(folder), timeout=600)
    return folder


def test_a_row_for_each_owner_and_mode(good):
    found = report(good)
    assert found.ok and fits(found) and len(found.graphs) == 1721
    assert sorted(row[:4] for row in rows(found, "Graphs by mode")[1:]) == [
        ["boot/draft", "full", "1, 2, 4", "3"],
        ["boot/target", "full", "1-256 (35)", "35"],
        ["boot/target", "piecewise", "1-512 (51)", "1,683"],
    ]
    slowest = [row[1] for row in rows(found, "Graphs: the slowest 5 of 1,721")[1:]]
    assert slowest == [row["graph"] for row in found.graphs[:5]]

    def sums(rank):
        logged = read_events(good, rank)
        ours = [e for e in logged if e.get("graph", e.get("name", "")).startswith("piecewise/")]
        times = [e["time"] for e in ours if e["event"].startswith("capture.")]
        return (
            sum(e["nodes"] for e in ours if e["event"] == "audit.finished"),
            sum(e["nbytes"] for e in ours if e["event"] == "resource.recorded"),
            sum(end - start for start, end in zip(times[::2], times[1::2], strict=True)),
        )

    row, expected = modes(found)["boot/target", "piecewise"], [*map(max, sums(0), sums(1))]
    assert [row["nodes"], row["nbytes"], row["seconds"]] == pytest.approx(expected)
    assert all(expected) and row["sizes"] == sorted(SIZES)


def test_the_drivers_memory_is_shown_as_a_part_of_the_graphs(good, tmp_path):
    def as_on_a_gpu(event):
        driver = (event["rank"] + 1) << 16
        if event["event"] == "capture.finished":
            event["driver_nbytes"] = driver
        elif (event["event"], event.get("kind")) == ("resource.recorded", "graph"):
            event["nbytes"] = driver + (1 << 20)

    found = report(rewrite(good, tmp_path, as_on_a_gpu))
    assert {row["driver_nbytes"] for row in found.graphs} == {1 << 17}
    assert modes(found)["boot/target", "piecewise"]["driver_nbytes"] == 1683 << 17
    header, *cells = rows(found, "Graphs by mode")
    assert header[5:7] == ["memory", "of it driver's"] and fits(found)
    assert ["39.4 MiB", "4.4 MiB"] in [row[5:7] for row in cells]
    assert rows(found, "Graphs: the slowest")[1][3:5] == ["1.1 MiB", "128.0 KiB"]


def test_a_log_of_the_first_release(run, tmp_path):
    """Its graphs are numbered, and it has nothing on the driver's memory."""
    run(2, env=logging_to(tmp_path), timeout=600)(functools.partial(engine_boot, is_named=False))
    found = report(rewrite(tmp_path, tmp_path, lambda event: event.pop("driver_nbytes", None)))
    assert found.ok and found.skipped == [] and fits(found) and "driver" not in found.text
    assert ["boot/target", "foreign", "1,718"] in [row[:3] for row in rows(found, "Graphs by")]
    assert modes(found)["boot/target", "foreign"]["sizes"] == []
    assert {row["driver_nbytes"] for row in found.graphs + found.modes} == {None}
    assert {row["graph"] for row in found.graphs} >= {f"foreign/{n}" for n in range(1718)}


def test_a_programs_own_labels(run, tmp_path):
    labels = "decode", "decode/8", "decode/8#2", "decode/16/lora", "draft/decode/4", "prefill"

    @run(env=logging_to(tmp_path))
    def _(me):
        x = torch.ones(8)
        for _ in range(2):  # only a label's latest capture counts
            with session(me) as owner:
                for label in [*labels, "huge/" + "9" * 5000, *(f"layer{n}" for n in range(20))]:
                    with owner.capture(label):
                        x.add_(1)
            owner.close()

    assert {row["mode"]: (row["graphs"], row["sizes"]) for row in report(tmp_path).modes} == {
        "decode": (4, [8, 16]),
        "draft/decode": (1, [4]),
        "prefill": (1, []),
        "huge/*": (1, []),
        "layer*": (20, []),
    }


def test_a_rank_fails_in_graph_1200(run, tmp_path):
    body = functools.partial(failing_boot, rank=2, skip=1199, body=engine_boot)
    run(3, env=logging_to(tmp_path), timeout=600)(body)
    found = report(tmp_path)
    assert found.blame == [("error", 2)] and fits(found)
    assert found.lines[0].startswith(
        "ERROR: rank 2 failed in 'boot/target', capturing graph 'piecewise/96#12', with OutOf"
    )
    assert "It had captured 1,199 graphs, which took 37.5 KiB." in found.lines[1]


def test_a_buffer_that_moves_under_every_graph(run, tmp_path):
    @run(2, env=logging_to(tmp_path / "events"), timeout=600)
    def _(me):
        print_to(tmp_path / "server.log")
        with pytest.raises(CaptureAborted):
            engine_boot(me, spoil=lambda owner, model: model["positions"].resize_(1 << 16))

    (tmp_path / "one by one").mkdir()  # as release 0.1.0 logs them
    for rank in range(2):
        with (tmp_path / "one by one" / f"rank-{rank}.jsonl").open("w") as file:
            for event in read_events(tmp_path / "events", rank):
                first, _ = event.get("graph"), event.pop("sequence", None)
                for label in event.pop("labels", ()):
                    message = event["message"].split(" In all")[0].replace(repr(first), repr(label))
                    print(json.dumps(event | {"graph": label, "message": message}), file=file)
                if event["event"] != "audit.finding":
                    print(json.dumps(event), file=file)

    for folder, problems in ("events", 1), ("one by one", 1718):
        found = report(tmp_path / folder)
        assert found.lines[0].startswith("DANGLING: on ranks 0, 1, graph 'piecewise/512' of")
        assert [line for line in found.lines if line.startswith("Also")] == [
            f"Also: the same goes for 1 buffer in 1,718 graphs on ranks 0, 1: {EVERY_GRAPH}"
        ]
        (repeat,) = found.repeats
        assert [problem["topic"] for problem in found.problems] == [repeat["topic"]] * problems
        assert fits(found)
    found = report(tmp_path / "server.log")
    assert found.lines[0].startswith("DANGLING: on ranks 0, 1, graph 'piecewise/512' of")
    assert "buffers: 1, graphs: 1718" in found.lines[0] and fits(found)


def test_thousands_of_warnings_hide_neither_another_nor_a_later_error(run, tmp_path):
    def replace_weights(owner, model):
        model |= {f"weight {n}": torch.ones(8) for n in range(LAYERS)}
        owner.verify()
        with contextlib.suppress(KeyError), owner.capture("extra"):
            model["missing"].add_(1)
        raise ValueError("the last straw")

    @run(env=logging_to(tmp_path), timeout=600)
    def _(me):
        with pytest.raises(ValueError, match="straw"):
            engine_boot(me, spoil=replace_weights)

    found = report(tmp_path)
    assert found.lines[0] == "ERROR: rank 0 failed in 'boot/target' with ValueError: the last straw"
    first, extent, other = (line for line in found.lines if line.startswith("Warning"))
    assert "graph 'piecewise/512' of" in first and "dropped or replaced" in first
    assert extent.endswith(f"the same goes for 33 buffers in 1,718 graphs on rank 0: {EVERY_GRAPH}")
    assert "graph 'extra' of 'boot/target' failed with KeyError" in other
    assert len(found.warnings) == 2 and fits(found)


@pytest.mark.parametrize("count", [8, 300])
def test_captures_that_fail_alike_are_folded_only_if_they_are_many(run, tmp_path, count):
    @run(env=logging_to(tmp_path))
    def _(me):
        with session(me) as owner:
            for size in range(1, count + 1):
                with contextlib.suppress(RuntimeError), owner.capture(f"decode/{size}"):
                    raise torch.OutOfMemoryError(f"Tried to allocate {size / 4} MiB")
        owner.close()

    found = report(tmp_path)
    shown = [line for line in found.lines if line.startswith("Warning")]
    assert len(found.warnings) == count and len(shown) == (8 if count == 8 else 2)
    assert shown[-1].endswith(
        "2.0 MiB" if count == 8 else "300 graphs on rank 0: 300 decode of sizes 1-300."
    )

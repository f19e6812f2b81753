"""Each folder here has one release's own files, which must never change.

They are the logs of four boots of two ranks on the CPU device, that release's ``report --json`` of
each, the calibration of its ``bench``, and the programs of its guide.
"""

import json
from pathlib import Path

import pytest

from graphlife.comm import calibration
from tests.support.boots import report
from tests.support.helpers import python


def each(pattern):
    paths = sorted(Path(__file__).parent.glob(f"[0-9]*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: "/".join(path.parts[-2:]))


def assert_has(new, old):
    """Fields may be added, and the texts for people may change."""
    if isinstance(old, dict):
        for key in old.keys() - {"text", "remedy", "verdict", "notes"}:
            assert_has(new[key], old[key])
        assert new.keys() >= old.keys()
    elif isinstance(old, list):
        for pair in zip(new, old, strict=True):
            assert_has(*pair)
    else:
        assert new == old


@each("*/rank-0.jsonl")
def test_its_logs_are_read_whole_and_give_all_that_its_json_has(path):
    found = report(path.parent)
    lines = [len(log.read_text().splitlines()) for log in sorted(path.parent.iterdir())]
    assert [rank["events"] for rank in found.ranks] == lines and found.skipped == []
    assert_has(vars(found), json.loads(path.parent.with_suffix(".json").read_text()))


@each("calibration.json")
def test_its_calibration_is_read_whole(path, monkeypatch):
    monkeypatch.setenv("GRAPHLIFE_CALIBRATION", str(path))
    (stored,) = json.loads(path.read_text())["topologies"]
    topology = calibration.Topology(tuple(stored.pop("devices")), stored.pop("transport"))
    assert json.loads(json.dumps(calibration.find(topology).as_json())) == stored


@each("guide_*.py")
def test_its_guides_programs_print_what_they_say(path):
    assert python(path).stdout.splitlines() == [path.read_text().rsplit("# ", 1)[1].strip()]

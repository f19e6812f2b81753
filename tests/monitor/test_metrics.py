"""The metrics of an engine's ranks, as another process collects them, and the alert rules."""

import os
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from prometheus_client import CollectorRegistry, generate_latest

from graphlife import current_session
from graphlife.engine.features import ALL_REDUCE, FeatureSet
from graphlife.engine.graphs import labeled
from graphlife.engine.serving import Reason
from graphlife.monitor import metrics
from tests.engine.test_engine import start
from tests.support import ROOT
from tests.support.helpers import command, python, synchronize, wait_for
from tests.support.monitoring import samples, until

PROMTOOL = shutil.which("promtool", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
needs_promtool = pytest.mark.skipif(not PROMTOOL, reason="needs promtool")


def scrape(folder):
    registry = CollectorRegistry()
    registry.register(metrics._Files(folder))
    return generate_latest(registry).decode()


@pytest.fixture
def scraped(run, tmp_path):
    """What two ranks publish after a known load, and while rank 0 waits for rank 1."""

    @run(2, env={metrics.FOLDERS: str(tmp_path)})
    def texts(me):
        engine = start(me, features=FeatureSet("an engine", True, [ALL_REDUCE]))
        group = SimpleNamespace(world_size=2, device_group=me.group)
        assert engine.dispatch.enable_all_reduce(group, "tp") is None
        x, huge = torch.ones(8, device=me.device), torch.ones(1 << 24, device=me.device)
        with (
            engine.boots.transaction("boot", me.group, me.group),
            engine.boots.nested_session("target"),
            labeled("full", 8),
            current_session().capture("full/8") as graph,
        ):
            engine.dispatch.all_reduce("tp", engine.dispatch.all_reduce("tp", x))
        engine.serving.start(me.group, replica=0)
        for rows in (8, 5, 5):
            engine.serving.count_replay("boot/target", "full", rows, 8)
            graph.replay()
        engine.serving.begin_eager("boot/target", Reason.TOO_LARGE)
        assert engine.dispatch.all_reduce("tp", huge) is None
        engine.serving.end_step()
        synchronize(me)

        def once(series, value):
            return until(lambda: samples(text := scrape(tmp_path)).get(series, 0) >= value and text)

        once(("eager_steps_total", str(1 - me.rank), "too_large", "target"), 1)
        loaded = once(("collectives_total", str(me.rank), "all_reduce", "engine"), 1)
        (tmp_path / f"{me.rank}.read").touch()
        wait_for(tmp_path / f"{1 - me.rank}.read")
        hung = me.rank and once(("oldest_unfinished_replay_seconds", "0"), 1)
        graph.replay()
        engine.shutdown.close()
        return loaded, hung

    return texts[1]


def test_the_counts_match_a_known_load_and_stay_current_in_a_hang(scraped):
    loaded, hung = map(samples, scraped)
    for rank in "01":
        assert loaded["replays_total", rank, "target", "full"] == 3
        assert loaded["batch_rows_total", rank, "target", "full"] == 18
        assert loaded["padding_rows_total", rank, "target", "full"] == 6
        assert loaded["eager_steps_total", rank, "too_large", "target"] == 1
        assert loaded["collectives_total", rank, "all_reduce", "graphlife"] == 6
        assert loaded["stalls_total", rank] == loaded["retirements_total", rank] == 0
        assert ("graph_memory_bytes", rank, "target") in loaded
    assert loaded["collectives_total", "1", "all_reduce", "engine"] == 1
    assert hung["oldest_unfinished_replay_seconds", "1"] == 0


@needs_promtool
@pytest.mark.cpu
def test_promtool_accepts_the_metrics_and_the_rules_use_only_those(scraped):
    command(PROMTOOL, "check", "metrics", input=scraped[0])
    used = re.findall(r"graphlife_(\w+)", (ROOT / "examples/alerts.yml").read_text())
    assert {*used} <= {name for name, *_ in samples(scraped[0])}


@needs_promtool
def test_the_alerts_fire_for_trouble_and_only_for_that():
    command(PROMTOOL, "check", "rules", ROOT / "examples/alerts.yml")
    command(PROMTOOL, "test", "rules", Path(__file__).with_name("alerts_test.yml"))


TWO_FRONT_ENDS = """
import multiprocessing, os, sys
from prometheus_client import REGISTRY, generate_latest
from graphlife.monitor import metrics
from graphlife.monitor.monitor import monitor

def start(*jobs):
    metrics.name_folder()  # as the plugin does in every process
    children = [multiprocessing.get_context("spawn").Process(target=f, args=[n]) for f, n in jobs]
    [each.start() for each in children], [each.join() for each in children]

def worker(replica):
    metrics.name_folder()
    metrics.Exporter(monitor(), replica).update()

def front_end(replica):
    metrics.name_folder(), metrics.serve(REGISTRY)
    start((worker, replica))
    open(f"{sys.argv[1]}/{replica}.txt", "wb").write(generate_latest())

if __name__ == "__main__":
    start((front_end, 0), (front_end, 1))
"""


def test_each_front_end_of_one_supervisor_has_its_own_replica(tmp_path):
    (tmp_path / "supervisor.py").write_text(TWO_FRONT_ENDS)
    python(tmp_path / "supervisor.py", tmp_path, env={"TMPDIR": str(tmp_path)})
    for replica in "01":
        text = (tmp_path / f"{replica}.txt").read_text()
        assert set(re.findall(r'replica="(\d)"', text)) == {replica}
    assert not [*tmp_path.glob("graphlife-metrics-*")]


def test_the_manual_lists_every_series():
    listed = re.findall(r"^\| `graphlife_(\w+)`", (ROOT / "docs/monitor.md").read_text(), re.M)
    assert listed == [*(f"{name}_total" for name in metrics._COUNTERS), *metrics._GAUGES]

"""An illegal access is logged with where the device was, and the report begins with it."""

import contextlib
import os
import time

import pytest

from graphlife.engine.serving import Reason, Serving
from tests.support.helpers import capture_in, session, synchronize
from tests.support.monitoring import STALL, await_event, report, watched, wild_read

ILLEGAL = 1 << 40


def crash_of(folder, rank):
    first = report(folder, status=1)["problems"][0]
    assert (first["kind"], first["rank"]) == ("crash", rank)
    return first["text"]


def test_in_a_replay_the_graph_and_its_memory_are_named(run, tmp_path, style):
    @run(2, env=watched(tmp_path), may_die=range(2))
    def _(me):
        read, offset = wild_read(me.device)
        with session(me) as boot:
            graph, _ = capture_in(boot, style, "foreign/0", read)
        graph.replay()
        offset.fill_(me.rank * ILLEGAL)
        graph.replay()
        await_event(tmp_path, "device.faulted")
        time.sleep(1)
        os._exit(0)

    text = crash_of(tmp_path, 1)
    assert "ILLEGAL_ADDRESS in graph 'foreign/0' of 'boot', replay 2. The audit follows 2" in text


@pytest.mark.parametrize(
    "where", ["in eager step 1 of 'boot'", "outside any graph, after graph 'full/1' of 'boot'"]
)
@pytest.mark.parametrize("aborts", [False, True], ids=["the process lives", "it aborts at once"])
def test_in_an_engines_step_without_a_graph(run, tmp_path, where, aborts):
    @run(env=watched(tmp_path), may_die=[0])
    def _(me):
        (read, offset), serving = wild_read(me.device), Serving(STALL, me.device, lambda: False)
        with session(me) as boot, boot.capture("full/1") as graph:
            read()
        serving.start(me.group, replica=0)
        graph.replay()
        if "eager" in where:
            serving.begin_eager("boot", Reason.NO_GRAPH)
        offset.fill_(ILLEGAL)
        read()
        if not aborts:
            await_event(tmp_path, "device.faulted")
            os._exit(0)
        with contextlib.suppress(RuntimeError):
            try:
                synchronize(me)
                raise RuntimeError("as a GPU's synchronize has by now")
            finally:
                serving.end_step()
        os._exit(0)

    assert f"ILLEGAL_ADDRESS {where}" in crash_of(tmp_path, 0)

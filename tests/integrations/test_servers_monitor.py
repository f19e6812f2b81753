"""The monitor and the metrics behind the HTTP servers, on a GPU, with two ranks and NCCL."""

import contextlib
import http.client
import os
import signal
import threading
import time

import pytest

from tests.integrations.test_servers import (
    ON_TWO_RANKS,
    STOP,
    TIME_TO_EXIT,
    UNCOMPILED,
    VLLM_SLEEPS,
    report,
    serving,
)
from tests.support.engines.servers import Vllm
from tests.support.helpers import library_path_with_cuda, read_events
from tests.support.monitoring import alarms, await_event, samples, until

pytestmark = [pytest.mark.cuda, pytest.mark.parametrize(("engine", "options"), ON_TWO_RANKS)]

STALL = 10
WATCHED = {"GRAPHLIFE_STALL": str(STALL)}


def load(server):
    """Keeps it busy with single requests, which may never be answered."""

    def ask():
        with contextlib.suppress(OSError, http.client.HTTPException):
            while True:
                server.generate([[5, 6]], 200)

    threading.Thread(target=ask, daemon=True).start()
    time.sleep(3)


@pytest.mark.parametrize(
    ("fault", "event", "words"),
    [
        ("SIGKILL", "stall.found", "DIED: rank 1 has died"),
        ("SIGSTOP", "stall.found", "STALL: rank 1 is stopped by a signal"),
        ("astray", "stall.found", "STALL: the ranks are in different graphs"),
        ("wild", "device.faulted", "CRASH: on rank 1, cuda:"),
    ],
)
def test_the_rank_and_the_graph_are_named(tmp_path, engine, options, fault, event, words):
    (tmp_path / "derailed").touch()
    options = options | (UNCOMPILED if engine is Vllm else {})
    with serving(engine, tmp_path, 2, options, WATCHED, is_disturbed=True) as server:
        load(server)
        struck = time.time()
        if fault.startswith("SIG"):
            os.kill(read_events(tmp_path / "events", 1)[-1]["pid"], getattr(signal, fault))
        else:
            server.ask_ranks(fault, [1])
        assert await_event(tmp_path / "events", event)["time"] - struck < STALL + 5
    first = report(tmp_path, status=1).splitlines()[0]
    print(first)
    assert first.startswith(words) and "graph 'full/1' of 'boot/" in first
    assert ("graph 'full/4'" in first) == (fault == "astray")


def test_a_healthy_server_has_the_right_counts_and_raises_no_alarm(tmp_path, engine, options):
    if engine is Vllm:
        more, env = VLLM_SLEEPS, {"VLLM_SERVER_DEV_MODE": "1"}
        owner, paths = "target", ("/sleep?level=1", "/wake_up")
    else:
        more = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
        more |= {"enable_metrics": True, "disable_overlap_schedule": True}
        more["disable_prefill_cuda_graph"] = True  # breakable graphs refuse the memory saver
        env = {"LD_LIBRARY_PATH": library_path_with_cuda()}
        owner, paths = "decode", ("/release_memory_occupation", "/resume_memory_occupation")
    with serving(engine, tmp_path, 2, options | more, env | WATCHED | TIME_TO_EXIT) as server:

        def rows():
            time.sleep(3)  # each rank updates its series once a second
            found = until(lambda: samples(server.ask("/metrics")))
            return [found["batch_rows_total", rank, owner, "full"] for rank in "01"]

        before = rows()
        for _ in range(5):
            server.generate([[5, 6, 7]], 101)
        assert [now - then for now, then in zip(rows(), before, strict=True)] == [500, 500]
        for path in paths:
            time.sleep(STALL + 2)
            server.ask(path, {"tags": None})
        server.generate([[5, 6, 7]], 8)
        server.process.terminate()
        assert server.survivors(STOP) == set()
    assert alarms(tmp_path / "events") == []
    assert "Ranks 0, 1 closed all sessions." in report(tmp_path, status=0).splitlines()[0]

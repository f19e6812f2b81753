"""vLLM's own dispatch and ``/metrics`` route, around a runner with graphlife's CPU graphs."""

import importlib.util
import shutil

import pytest
import torch

from graphlife.engine.serving import Reason
from graphlife.monitor import metrics
from graphlife.monitor.monitor import monitor
from tests.integrations.vllm.test_by_size import LAZY, ways
from tests.integrations.vllm.test_checks import with_a_copy
from tests.integrations.vllm.test_updates import imported  # noqa: F401
from tests.support.engines.vllm_cpu import find
from tests.support.engines.vllm_sizes import SizedEngine
from tests.support.forks import forked
from tests.support.monitoring import samples, until

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a fork cannot use a GPU")


def scraped(last):
    """Returns what ``/metrics`` has, once it has that series."""
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    find("vllm.entrypoints.serve.instrumentator.metrics:attach_router")(app := FastAPI())
    try:
        with TestClient(app) as client:
            until(lambda: last in samples(client.get("/metrics").text))
            return samples(client.get("/metrics").text)
    finally:
        shutil.rmtree(metrics._folders()[0])


def test_the_metrics_match_a_known_load_under_late_capture():
    @forked(**LAZY)
    def _():
        engine = SizedEngine()
        engine.boot(warm_up=lambda: ways(engine, 4, 2))
        assert ways(engine, 3, 5) == ["NONE", *["FULL"] * 4]
        assert ways(engine, 2, 2, is_decode=False) == ["NONE", "PIECEWISE"]
        found = scraped(("batch_rows_total", "0", "target", "piecewise"))
        assert found["batch_rows_total", "0", "target", "full"] == 12
        assert found["padding_rows_total", "0", "target", "full"] == 4
        assert found["eager_steps_total", "0", "not_captured", "target"] == 2
        assert found["late_captures_total", "0", "captured"] == 2
        assert found["checks_total", "0", "equal"] == 2
        assert found["replays_total", "0", "target", "full"] > 4  # a check replays too


def test_an_eager_step_ends_with_the_sampling_in_which_it_ran_even_if_that_raises():
    @forked(GRAPHLIFE="1")
    def _():
        def sample_tokens(grammar):
            engine.state.serving.begin_eager("boot/draft", Reason.NO_GRAPH)
            raise ValueError("the draft has failed")

        engine = SizedEngine().boot()
        engine.runner.sample_tokens = sample_tokens
        with pytest.raises(ValueError, match="the draft"):
            engine.worker.sample_tokens(None)
        last = monitor().recorder.record.launches()[-1]
        assert (last.owner, last.is_unfinished) == ("boot/draft", False)


def test_the_steps_of_a_retired_graph_count_as_eager():
    @forked(GRAPHLIFE="1")
    def _():
        ways(SizedEngine(fault=with_a_copy).boot(), 4, 3)
        found = scraped(("eager_steps_total", "0", "retired", "target"))
        assert found["eager_steps_total", "0", "retired", "target"] == 2
        assert found["retirements_total", "0"] == found["checks_total", "0", "different"] == 1

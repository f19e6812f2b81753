"""The monitor and the metrics in the real SGLang, on two ranks."""

import pytest

from tests.integrations.sglang.test_engine import (
    GENERATE,
    ONE_BY_ONE,
    OUR_SUM,
    PLAN,
    assert_quiet,
    pytestmark,  # noqa: F401
    serve,
    tiny,
    write_models,
)
from tests.support.engines.sglang_launch import launch
from tests.support.monitoring import STALL, report, samples

WATCHED = {"GRAPHLIFE_STALL": str(STALL)}


def test_the_metrics_match_a_known_load_and_an_idle_engine_is_no_stall(tmp_path):
    steps = {"alone": ONE_BY_ONE, "idle": ("scrape", {"seconds": 2 * STALL})}
    options = {"enable_metrics": True, "disable_overlap_schedule": True}
    assert_quiet(serve(tmp_path, steps, 2, options=options, env=OUR_SUM | WATCHED))
    found, requests = samples((tmp_path / "metrics.txt").read_text()), len(tiny.PROMPTS)
    for rank in "01":
        assert found["batch_rows_total", rank, "decode", "full"] == requests * (tiny.TOKENS - 1)
        assert found["padding_rows_total", rank, "decode", "full"] == 0
        assert found["eager_steps_total", rank, "no_graph", "prefill"] == requests
        assert found["checks_total", rank, "equal"] > 0
        assert found["collectives_total", rank, "all_reduce", "graphlife"] > 0
    assert report(tmp_path, status=0)["verdict"].endswith("Ranks 0, 1 closed all sessions.")


@pytest.mark.parametrize(
    ("name", "words"), [("SIGKILL", "has died"), ("SIGSTOP", "is stopped by a signal")]
)
def test_a_lost_scheduler_is_named_with_its_graph(tmp_path, name, words):
    write_models(tmp_path)
    launch(tmp_path, 2, steps=[GENERATE, ("strike", {"name": name})], env=WATCHED, **PLAN)
    verdict = report(tmp_path, status=1)["verdict"]
    assert verdict.startswith(f"rank 1 {words}: ") and "of 'boot/decode', replay" in verdict


def test_a_device_fault_between_two_steps_is_logged_before_the_abort(tmp_path):
    write_models(tmp_path)
    launch(tmp_path, steps=[("fault_in_the_next_wait", {}), GENERATE], env=WATCHED, **PLAN)
    first = report(tmp_path, status=1)["problems"][0]
    assert first["kind"] == "crash" and "ILLEGAL_ADDRESS" in first["text"]

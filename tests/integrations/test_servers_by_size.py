"""Late capture and skipping behind the HTTP servers, on a GPU. `serving` checks the tokens."""

import time

import pytest

from tests.integrations.test_servers import (
    ON_TWO_RANKS,
    OUR_SUM,
    UNCOMPILED,
    VLLM_SLEEPS,
    assert_gives_the_tokens_of,
    named,
    needs,
    report,
    serving,
    with_our,
)
from tests.support.engines import sglang_launch
from tests.support.engines.servers import Sglang, Vllm
from tests.support.helpers import library_path_with_cuda, read_events

pytestmark = pytest.mark.cuda

LAZY, SKIP = {"GRAPHLIFE_CAPTURE": "lazy"}, {"GRAPHLIFE_ON_ERROR": "skip"}
EAGLE = {"speculative_config": {"method": "eagle", "model": "draft", "num_speculative_tokens": 2}}
EXTENSIBLE = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.25}
"""vLLM then profiles the GPU's free memory, and fails if another test frees some meanwhile."""


def logs(folder, ranks):
    return [read_events(folder / "events", rank) for rank in range(ranks)]


def late(log):
    return {(each["session"], each["graph"]) for each in named(log, "size.started") if each["late"]}


def alarms(log):
    return [event for event in log if event["level"] != "info"]


@pytest.mark.parametrize(
    ("engine", "ranks", "options", "owners"),
    [
        pytest.param(
            Vllm, 1, EXTENSIBLE, "target", marks=[needs(Vllm), pytest.mark.alone], id="vllm"
        ),
        pytest.param(
            Vllm, 2, {"tensor_parallel_size": 2}, "target", marks=needs(Vllm), id="vllm-tp2"
        ),
        pytest.param(
            Vllm, 1, EAGLE, "target draft-prefill draft-decode", marks=needs(Vllm), id="vllm-draft"
        ),
        pytest.param(Sglang, 1, {}, "prefill decode", marks=needs(Sglang), id="sglang"),
        pytest.param(
            Sglang, 2, {"tp_size": 2}, "prefill decode", marks=needs(Sglang), id="sglang-tp2"
        ),
        pytest.param(
            Sglang, 1, sglang_launch.EAGLE, "decode", marks=needs(Sglang), id="sglang-draft"
        ),
    ],
)
def test_tokens_are_right_while_graphs_are_captured(tmp_path, engine, ranks, options, owners):
    with serving(engine, tmp_path, ranks, options, LAZY | OUR_SUM) as server:
        assert_gives_the_tokens_of(server.reference, server)
    for log in logs(tmp_path, ranks):
        wanted = {f"boot/{owner}" for owner in owners.split()}
        assert {owner for owner, _ in late(log)} >= wanted and alarms(log) == []
        assert {event["session"] for event in named(log, "graph.checked")} >= wanted
        assert ranks == 1 or with_our(log, "all_reduce") & late(log)
    assert report(tmp_path, status=0).startswith("OK")


@pytest.mark.parametrize(
    "engine", [pytest.param(each, marks=needs(each)) for each in (Vllm, Sglang)]
)
def test_sizes_are_captured_before_and_after_a_sleep(tmp_path, engine):
    if engine is Vllm:
        options, env = VLLM_SLEEPS, {"VLLM_SERVER_DEV_MODE": "1"}
        paths = "/sleep?level=1", "/wake_up"
    else:
        options = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
        options["disable_prefill_cuda_graph"] = True  # breakable graphs refuse the memory saver
        env = {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1", "LD_LIBRARY_PATH": library_path_with_cuda()}
        paths = "/release_memory_occupation", "/resume_memory_occupation"
    with serving(engine, tmp_path, 1, options, LAZY | env, checks_tokens=False) as server:
        server.generate([[5, 6]], 8)
        time.sleep(1)  # SGLang refuses while the last batch is in flight
        for path in paths:
            server.ask(path, {"tags": None})
        assert_gives_the_tokens_of(server.reference, server)
    (log,) = logs(tmp_path, 1)
    woken = log.index(named(log, "session.resumed")[0])
    assert late(log[:woken]) and late(log[woken:]) and named(log, "graph.diverged") == []


@pytest.mark.parametrize("where", ["warming up", "capturing"])
@pytest.mark.parametrize("env", [LAZY, SKIP], ids=["late", "at boot"])
@pytest.mark.parametrize(("engine", "options"), ON_TWO_RANKS)
def test_both_ranks_skip_the_size_for_which_one_has_no_memory(
    tmp_path, engine, options, env, where
):
    """Rank 1 is refused memory between two of the engine's own all-reduces, for one request.

    The graph of four comes first, and must still replay after that rollback.
    """
    (tmp_path / "short-1").write_text(f"1 {where}")
    options = options | (UNCOMPILED if engine is Vllm else {})
    with serving(engine, tmp_path, 2, options, env, is_disturbed=True) as server:
        assert_gives_the_tokens_of(server.reference, server)
    for log in logs(tmp_path, 2):
        assert {(e["graph"], e["culprit"]) for e in named(log, "size.skipped")} == {("full/1", 1)}
        assert "full/4" in {each["graph"] for each in named(log, "graph.checked")}
        measured = named(log, "rollback.measured")
        assert measured and not any(each["leaked"] or each["kept"] for each in measured)
    assert "No graph: " in report(tmp_path, status=0)

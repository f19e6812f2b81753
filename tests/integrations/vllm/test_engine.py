"""The adapter in vLLM's offline engine, on a GPU, for what a test can do only from within a rank.

Each test boots an engine, which takes a minute. See also ``../test_servers.py``.
"""

import importlib.metadata
import importlib.util
import json
import time

import pytest

from tests.support.engines import tiny
from tests.support.engines.vllm_launch import SIZES, launch
from tests.support.helpers import read_events

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

pytestmark = pytest.mark.cuda

RELEASE = importlib.metadata.version("vllm")
IS_OLD = RELEASE == "0.26.0"
old = pytest.mark.skipif(not IS_OLD, reason="needs the V1 runner of vLLM 0.26.0")

V1 = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
OUR_SUM = {"GRAPHLIFE_ALL_REDUCE": "On", "GRAPHLIFE_ALL_REDUCE_MAX": "16KB"}
EAGLE = {"speculative_config": {"method": "eagle", "model": "draft", "num_speculative_tokens": 2}}
CUSTOM = {"disable_custom_all_reduce": False}
DCP = {"decode_context_parallel_size": 2}
PIECEWISE = {"compilation_config": {**SIZES, "cudagraph_mode": "PIECEWISE"}}
UNCOMPILED = {"compilation_config": {**SIZES, "mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}}
PLAN = {"prompts": tiny.PROMPTS, "tokens": tiny.TOKENS}


@pytest.fixture
def serve(tmp_path):
    """Runs an engine to its end, checks what must always hold, and returns rank 0's report."""
    reference = tiny.write_models(tmp_path)

    def serve(ranks=1, **arguments):
        reports = []
        for rank, done in enumerate(launch(tmp_path, ranks, **PLAN, **arguments)):
            output = done.stdout + done.stderr
            assert done.returncode == 0, output[-6000:]
            report = json.loads((tmp_path / f"report-{rank}.json").read_text())
            for answers in report["answers"]:
                assert [*map(len, answers)] == [tiny.TOKENS] * len(tiny.PROMPTS)
                assert tiny.shortfall(reference, answers) <= tiny.TOLERANCE
            (report["line"],) = (line for line in output.splitlines() if "graphlife on" in line)
            report["output"] = output
            report["events"] = read_events(tmp_path, rank)
            alarms = [event for event in report["events"] if event["level"] != "info"]
            assert (alarms, report["findings"], report["left"]) == ([], [], [])
            reports.append(report)
        return reports[0]

    return serve


def owners(report, kind):
    return sorted({owner for owner, its, _ in report["resources"] if its == kind})


def events(report, name):
    return [event for event in report["events"] if event["event"] == name]


def captured(report, words):
    """The owners of graphs that hold such a call."""
    graphs = events(report, "capture.finished")
    return sorted({e["session"] for e in graphs if any(words in call for call in e["collectives"])})


@old
def test_the_v1_runner_has_one_owner_for_target_and_draft(serve):
    assert owners(serve(options=EAGLE, env=V1), "graph") == ["boot/runner"]


def test_our_all_reduce_runs_on_each_owners_channel_beside_vllms_custom_one(serve):
    report = serve(2, options=EAGLE | CUSTOM, env=OUR_SUM)
    managers = ["boot/draft-decode", "boot/draft-prefill", "boot/target"]
    assert {f"all_reduce#0 of {owner}" for owner in managers} <= set(report["ran"])
    theirs = [name for _, kind, name in report["resources"] if kind == "communicator"]
    assert {"tp:0/PyNcclCommunicator", "tp:0/CustomAllreduce"} <= set(theirs)


@pytest.mark.parametrize(
    ("options", "env"),
    [
        pytest.param(DCP, {**V1, "GRAPHLIFE_AUDIT": "off"}, id="V1", marks=old),
        pytest.param(DCP | PIECEWISE | {"dcp_comm_backend": "a2a"}, {}, id="a2a"),
        pytest.param(
            DCP | UNCOMPILED,
            {},
            id="uncompiled",
            marks=pytest.mark.skipif(RELEASE != "0.35.0", reason="needs vLLM 0.35.0"),
        ),
    ],
)
def test_dcp_with_our_exchange(serve, options, env):
    """Even without us, V2's full graphs get a Llama's DCP wrong in 0.26.0, and crash in 0.36.0."""
    report = serve(2, options=options, env={**env, "GRAPHLIFE_DCP": "1"}, grows=True)
    assert "DCP (2 ranks" in report["line"] and report["ran"]
    # Beside an NCCL that is too old for it, vLLM has no communicator of its own, and says so.
    has_none = "Using [] all-reduce backends (in dispatch order) for group 'dcp:0'"
    is_listed = any(name.startswith("dcp:0/") for _, _, name in report["resources"])
    assert is_listed == (has_none not in report["output"])
    if "a2a" not in options.values():  # between piecewise graphs, attention is eager
        assert captured(report, "gather of") == captured(report, "merge in base e") != []
        assert owners(report, "workspace") == captured(report, "gather of")


@pytest.mark.parametrize("options", [CUSTOM, {}], ids=["custom all-reduce", "NCCL"])
def test_a_fault_in_one_ranks_draft_ends_every_rank(tmp_path, options):
    tiny.write_models(tmp_path)
    ranks = launch(tmp_path, 2, options=EAGLE | UNCOMPILED | options, fails=True, **PLAN)
    ended = time.time()
    for done, kind in zip(ranks, ("CaptureAborted", "InjectedFault"), strict=True):
        errors = [line for line in done.stderr.splitlines() if f".{kind}: " in line]
        assert done.returncode == 1 and errors, done.stderr[-6000:]
        assert "injected at capture.end on rank 1" in errors[-1]
    logs = [read_events(tmp_path, rank) for rank in range(2)]
    failed = next(event for event in logs[1] if event["event"] == "session.failed")
    assert failed["session"] == "boot/draft-prefill" and ended - failed["time"] < 60  # of 1800
    for log in logs:
        assert ("session.rolled_back", "boot") in {(e["event"], e.get("session")) for e in log}


@pytest.mark.alone
def test_sleep_and_wake(serve):
    options = {"enable_sleep_mode": True, **UNCOMPILED, **(EAGLE if IS_OLD else {})}
    if not IS_OLD:
        options["sleep_mode_offload_cudagraph"] = True
    report = serve(2, options=options, env=OUR_SUM, sleeps=True)
    assert report["states"] == ["suspended", "suspended", "committed"]
    assert f"NCCL graph registration {'on' if IS_OLD else 'off'}" in report["line"]


@pytest.mark.alone
def test_a_profile_gives_everything_back(serve):
    options = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.15, **UNCOMPILED}
    if not IS_OLD:
        options["enable_extensible_kv_cache"] = False
    report = serve(2, options=options, env={**OUR_SUM, **(V1 if IS_OLD else {})})

    def kinds(name):
        return sorted(e["kind"] for e in events(report, name) if e["session"].startswith("profile"))

    assert kinds("resource.recorded") == kinds("resource.released")
    assert {"graph", "channel", "pinned"} <= set(kinds("resource.released"))
    (measured,) = events(report, "rollback.measured")
    assert (measured["session"], measured["leaked"], measured["kept"]) == ("profile", 0, 0)

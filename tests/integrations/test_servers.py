"""The adapters behind the real HTTP servers, on a GPU. Each test boots one, so use ``-n``.

To learn whether an engine can run a case at all, run its test with ``GRAPHLIFE=0``. It then checks
the tokens and the stop, and skips the rest.
"""

import contextlib
import http.client
import importlib.util
import os
import re
import signal
import time

import pytest

from tests.support.engines.servers import Sglang, Vllm
from tests.support.engines.vllm_launch import granting_peer_access
from tests.support.helpers import python, read_events
from tests.support.mps import shared_gpu

pytestmark = pytest.mark.cuda

IS_STOCK = os.environ.get("GRAPHLIFE") == "0"
STOP = 60
"""Seconds for a server to stop."""
GRACE = 5
"""Seconds that vLLM gives its workers to end by themselves, before it sends them signals."""
TIME_TO_EXIT = {"VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": "30"}
"""Even without us, NCCL's aborts and the interpreter's exit take a worker about all of GRACE."""

CHECK = "check against eager"
OUR_SUM = {"GRAPHLIFE_ALL_REDUCE": "1"}
OUR_KERNELS = OUR_SUM | {"GRAPHLIFE_DCP": "1"}
DIRECT_MERGE = {"VLLM_USE_DIRECT_DCP_A2A": "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
DIRECT_MERGE |= {"VLLM_USE_DIRECT_DCP_Q_GATHER": "0", "VLLM_USE_DIRECT_DCP_KV_GATHER": "0"}
MLA = {"dtype": "bfloat16", "attention_backend": "FLASH_ATTN_MLA", "moe_backend": "triton"}
UNCOMPILED = {
    "compilation_config": {
        **Vllm.TINY["compilation_config"],
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
    }
}
VLLM_SLEEPS = {"enable_sleep_mode": True, "kv_cache_memory_bytes": 3 << 30}
"""vLLM fails if the GPU is fuller after a sleep, so it must free more than other tests take."""
DEFAULTS = {
    # With no time to stop in, `vllm serve` answers SIGTERM by killing its workers.
    "vllm": {"shutdown_timeout": STOP},
    "sglang": {"disable_prefill_cuda_graph": None, "cuda_graph_bs_prefill": [4, 8, 64]},
}


def needs(engine):
    is_missing = not importlib.util.find_spec(engine.NAME)
    return pytest.mark.skipif(is_missing, reason=f"needs {engine.NAME}")


@contextlib.contextmanager
def serving(engine, folder, ranks, options, env, checks_tokens=True, **how):
    """Yields a server that has given the reference's tokens, in a batch and one by one."""
    from tests.support.engines import tiny  # late: a skipped test need not import transformers

    is_mla = options.get("attention_backend") == MLA["attention_backend"]
    draft = ("LlamaForCausalLMEagle", True) if "speculative_algorithm" in options else ()
    reference = tiny.write_deepseek(folder) if is_mla else tiny.write_models(folder, *draft)
    env = env | {"GRAPHLIFE": str(int(not IS_STOCK)), "GRAPHLIFE_LOG_DIR": str(folder / "events")}
    options = engine.TINY | DEFAULTS[engine.NAME] | options
    with engine(folder, options, env, ranks=ranks, **how) as server:
        try:
            server.wait_until_healthy()
            if checks_tokens:
                assert_gives_the_tokens_of(reference, server)
            for rank in () if IS_STOCK else range(ranks):
                findings = named(read_events(folder / "events", rank), "audit.finding")
                assert [finding for finding in findings if finding["is_stale"]] == []
            server.reference = reference
            yield server
        finally:
            print(server.output[-12000:])


def assert_gives_the_tokens_of(reference, server):
    from tests.support.engines import tiny

    together = server.generate(tiny.PROMPTS, tiny.TOKENS)
    apart = [server.generate([prompt], tiny.TOKENS)[0] for prompt in tiny.PROMPTS]
    for answers in (together, apart):
        assert [*map(len, answers)] == [tiny.TOKENS] * len(tiny.PROMPTS)
        print("shortfall", shortfall := tiny.shortfall(reference, answers))
        assert shortfall <= tiny.TOLERANCE


def serve(engine, folder, ranks=1, env=None, off=(), **options):
    """Runs a server from its boot to its SIGTERM, and returns each rank's events."""
    with serving(engine, folder, ranks, options, TIME_TO_EXIT | (env or {})) as server:
        if "speculative_config" in options:
            drafted = re.findall(r"num_draft_tokens_total\{.*\} (\S+)", server.ask("/metrics"))
            assert sum(map(float, drafted)) > 0
        mapped = server.shared_memory()
        server.process.terminate()
        signalled = time.monotonic()
        assert server.survivors(STOP) == set()
        print(f"the server ended after {time.monotonic() - signalled:.1f} s")
        assert server.process.wait(STOP) == 0
    output = server.output
    assert re.findall("force killing|workers still running|Schedulers still alive", output) == []
    for file in mapped:
        if file.name.startswith(("sglang_loads_", "sgl_shm_")):  # SGLang leaves its own behind
            file.unlink(missing_ok=True)
    assert [file for file in mapped if file.exists()] == []
    if IS_STOCK:
        pytest.skip("the stock engine runs this case")

    lines = re.findall(r"graphlife on rank (\d+) of (.*)", output)
    assert sorted(int(rank) for rank, _ in lines) == [*range(ranks)]
    for _, line in lines:
        assert "capture" in line and "unknown" not in line and "but not" not in line
        assert sorted(re.findall(r"; ([^;:]*) is off: ", line)) == sorted(off), line
    logs = [read_events(folder / "events", rank) for rank in range(ranks)]
    for log in logs:
        assert [event for event in log if event["level"] != "info"] == []
        assert serials(log, "resource.recorded") == serials(log, "resource.released") != set()
        assert "boot" in {event["session"] for event in named(log, "session.committed")}
        for names in graphs(log).values():
            assert all(
                re.fullmatch(r"(full|piecewise|breakable)/\d+(#\d+)?", name) for name in names
            ), names
    assert report(folder, status=0).startswith("OK")
    return logs


def report(folder, status):
    return python("-m", "graphlife", "report", folder / "events", status=status).stdout


def named(log, name):
    return [event for event in log if event["event"] == name]


def serials(log, name):
    return {event["serial"] for event in named(log, name)}


def ranks_of(log, session):
    return next(e["ranks"] for e in named(log, "session.opened") if e["session"] == session)


def graphs(log):
    """The names of each owner's."""
    found = {}
    for event in named(log, "capture.finished"):
        found.setdefault(event["session"], set()).add(event["graph"])
    return found


def every_graph(log):
    return {(event["session"], event["graph"]) for event in named(log, "capture.finished")}


def with_our(log, operation):
    """The graphs in which our kernel does that."""
    return {
        (event["session"], event["graph"])
        for event in named(log, "capture.finished")
        if any(operation in call and call.endswith("by kernel") for call in event["collectives"])
    }


def assert_target_and_drafts_hold_their_own(log, *communicators):
    """Each has a channel of each communicator, which its graphs use and no other graph does."""
    owners = set(graphs(log))
    assert owners == {"boot/target", "boot/draft-prefill", "boot/draft-decode"}
    channels = {event["serial"]: event for event in named(log, "channel.opened")}
    held = {
        (event["session"], channels[serial]["session"], channels[serial]["name"].partition("#")[0])
        for event in named(log, "capture.finished")
        for serial in channels.keys() & event["holds"]
    }
    assert held == {(owner, owner, name) for owner in owners for name in communicators}


@needs(Vllm)
def test_vllm_with_one_rank(tmp_path):
    (log,) = serve(Vllm, tmp_path, env=OUR_KERNELS, off=["all-reduce", "DCP"])
    assert graphs(log).keys() == {"boot/target"}
    assert {"full/4", "piecewise/4#2"} <= graphs(log)["boot/target"]


@needs(Vllm)
def test_vllm_with_two_ranks_and_our_all_reduce(tmp_path):
    for log in serve(Vllm, tmp_path, 2, OUR_SUM, tensor_parallel_size=2):
        assert with_our(log, "all_reduce") == every_graph(log) >= {("boot/target", "full/4")}
        assert ("boot/target", "full/4") in with_our(log, "with norm")


@needs(Vllm)
def test_vllm_with_a_draft_model(tmp_path):
    eagle = {"method": "eagle", "model": "draft", "num_speculative_tokens": 2}
    for log in serve(Vllm, tmp_path, 2, OUR_SUM, tensor_parallel_size=2, speculative_config=eagle):
        assert_target_and_drafts_hold_their_own(log, "all_reduce")


@needs(Vllm)
def test_vllm_with_two_pipeline_stages(tmp_path):
    for log in serve(Vllm, tmp_path, 2, off=[CHECK], pipeline_parallel_size=2):
        assert "full/4" in graphs(log)["boot/stage/target"]
        assert ranks_of(log, "boot") == [0, 1]


@needs(Vllm)
def test_vllm_with_data_and_expert_parallelism(tmp_path):
    """Its graphs hold the experts' exchanges, so the two engines must commit together."""
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "api_server_count": 1}
    for log in serve(Vllm, tmp_path, 2, off=[CHECK], **MLA, **options):
        assert "full/4" in graphs(log)["boot/stage/target"]
        assert ranks_of(log, "boot") == [0, 1]


@needs(Vllm)
@pytest.mark.parametrize(
    ("ranks", "options", "env"),
    [
        pytest.param(2, {}, {}, id="2"),
        # The Triton kernel of vLLM's default exchange compiles only for a power of two.
        pytest.param(3, {"dcp_comm_backend": "a2a", **UNCOMPILED}, {}, id="3"),
        pytest.param(2, {"dcp_comm_backend": "a2a", **UNCOMPILED}, DIRECT_MERGE, id="direct"),
    ],
)
def test_vllm_with_mla_mtp_and_dcp_on_our_kernels(tmp_path, ranks, options, env):
    options = options | {
        "tensor_parallel_size": ranks,
        "decode_context_parallel_size": ranks,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
    }
    for log in serve(Vllm, tmp_path, ranks, OUR_KERNELS | env, **MLA, **options):
        whole = {(owner, name) for owner, name in every_graph(log) if name.startswith("full/")}
        assert with_our(log, "gather") == with_our(log, "merge") == whole  # pieces lack attention
        assert with_our(log, "all_reduce") >= whole
        assert_target_and_drafts_hold_their_own(log, "all_reduce", "dcp")


@needs(Vllm)
def test_vllm_ends_in_its_grace_period_when_a_worker_is_killed(tmp_path):
    with serving(Vllm, tmp_path, 2, {"tensor_parallel_size": 2, **UNCOMPILED}, OUR_SUM) as server:
        peer, victim = (
            int(re.search(rf"Worker_TP{rank} pid=(\d+)", server.output)[1]) for rank in range(2)
        )
        os.kill(victim, signal.SIGKILL)
        killed = time.monotonic()
        assert server.survivors(STOP, among={peer}) == set()
        print(f"the peer ended after {time.monotonic() - killed:.1f} s, of {GRACE}")
        assert server.survivors(STOP) == set()
    assert "all workers exited gracefully" in server.output
    if not IS_STOCK:
        assert "rank 1" in report(tmp_path, status=1).splitlines()[0]


@needs(Vllm)
def test_vllms_default_stop_which_kills_all_workers_is_no_failure(tmp_path):
    options = {"tensor_parallel_size": 2, "shutdown_timeout": None, **UNCOMPILED}
    with serving(Vllm, tmp_path, 2, options, OUR_SUM) as server:
        server.process.terminate()
        assert server.survivors(STOP) == set()
    if not IS_STOCK:
        assert report(tmp_path, status=0).startswith("OK")


@needs(Sglang)
def test_sglang_with_one_rank(tmp_path):
    (log,) = serve(Sglang, tmp_path, env=OUR_KERNELS, off=["all-reduce", "DCP"])
    assert graphs(log).keys() == {"boot/decode", "boot/prefill"}


@needs(Sglang)
def test_sglang_with_two_ranks_and_our_all_reduce(tmp_path):
    for log in serve(Sglang, tmp_path, 2, OUR_SUM, tp_size=2):
        assert {owner for owner, _ in with_our(log, "all_reduce")} == {
            "boot/decode",
            "boot/prefill",
        }
        assert "boot/decode" in {owner for owner, _ in with_our(log, "with norm")}


ON_TWO_RANKS = [
    pytest.param(Vllm, {"tensor_parallel_size": 2}, marks=needs(Vllm), id="vllm"),
    pytest.param(Sglang, {"tp_size": 2}, marks=needs(Sglang), id="sglang"),
]
MEMORY_SLACK = 1 << 20, 8 << 20
"""Bytes in use, and reserved. Keeping a model or a graph pool at each update would exceed them."""


@pytest.mark.alone
@pytest.mark.skipif(IS_STOCK, reason="a stock engine has nothing to tune")
@pytest.mark.parametrize(("engine", "options"), ON_TWO_RANKS)
def test_a_server_tunes_itself_beside_its_custom_all_reduce(tmp_path, engine, options):
    with shared_gpu(2) as mps:
        env = OUR_SUM | {"GRAPHLIFE_TUNING": "on"} | mps
        env |= granting_peer_access(tmp_path, 2) if mps else {}
        for log in serve(engine, tmp_path, 2, env, disable_custom_all_reduce=None, **options):
            assert len(named(log, "tuning.finished")) == 1 and with_our(log, "with norm")
            (opened,) = named(log, "communicator.opened")
            assert opened["calibrated"] and 0 < opened["cutoffs"]["all_reduce"] <= 256 << 10
    assert (tmp_path / "calibration.json").exists()


@pytest.mark.skipif(IS_STOCK, reason="a stock engine goes on with the old weights")
@pytest.mark.parametrize(("engine", "options"), ON_TWO_RANKS)
def test_tokens_follow_ten_updates_that_rebind_and_memory_stays_flat(tmp_path, engine, options):
    from tests.support.engines import tiny

    def count(name):
        (found,) = {len(named(read_events(tmp_path / "events", rank), name)) for rank in range(2)}
        return found

    with serving(engine, tmp_path, 2, options, OUR_SUM, is_disturbed=True) as server:
        references = {"target": server.reference, "update": tiny.write_update(tmp_path)}
        server.update("update")
        assert_gives_the_tokens_of(references["update"], server)
        assert count("adapter.dropped") == 0  # it was in place

        memory = []
        for path in ("target", "update") * 5:
            memory.append(server.update(path, [0, 1]))
            assert_gives_the_tokens_of(references[path], server)
        # The weights stay equal, so the cached prefixes are right unless the capture spoils them.
        memory.append(server.update("update", [1], keeps_cache=True))
        assert_gives_the_tokens_of(references["update"], server)

    assert (count("adapter.dropped"), count("adapter.recaptured")) == (11, 11)
    print("replaced weights alive, bytes in use, bytes reserved:", *memory, sep="\n")
    for (_, *early), (alive, *late) in [
        (memory[2][0], memory[9][0]),
        (memory[2][1], memory[10][0]),
    ]:
        assert alive == 0
        assert all(b - a <= slack for a, b, slack in zip(early, late, MEMORY_SLACK, strict=True))
    for rank in range(2):
        captured = graphs(read_events(tmp_path / "events", rank))
        boot = {owner: names for owner, names in captured.items() if owner.startswith("boot/")}
        assert boot and all(captured[o.replace("boot", "recapture")] == boot[o] for o in boot)


@pytest.mark.skipif(IS_STOCK, reason="it needs our kernels")
@pytest.mark.parametrize(("engine", "options"), ON_TWO_RANKS)
def test_no_token_is_sent_from_a_broken_step(tmp_path, engine, options):
    """Rank 1 is late for the last step, so no later replay can raise in time."""
    (tmp_path / "impatient").touch()
    options = options | (UNCOMPILED if engine is Vllm else {})
    with serving(engine, tmp_path, 2, options, OUR_SUM, is_disturbed=True) as server:
        server.ask_ranks("late", [1])
        with pytest.raises((OSError, http.client.HTTPException)):
            server.generate([[5, 6, 7]], 2)
    assert "ChannelBroken" in server.output
    assert named(read_events(tmp_path / "events", 0), "channel.broken")[0]["peer"] == 1

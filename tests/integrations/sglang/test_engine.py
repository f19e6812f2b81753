"""The adapter in the real SGLang. Each engine takes most of a minute to boot.

Without a GPU its CUDA graph runner captures graphlife's CPU graphs: see
``tests/support/engines/sglang_cpu.py``.
"""

import importlib.util
import json
import time
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from graphlife_sglang import releases
from tests.support.engines import sglang_cpu
from tests.support.engines.sglang_launch import EAGLE, launch
from tests.support.helpers import library_path_with_cuda, read_events

if not importlib.util.find_spec("sglang"):
    pytest.skip("needs SGLang: run `make test-sglang`", allow_module_level=True)

sglang_cpu.mend_transformers()
tiny = importlib.import_module("tests.support.engines.tiny")

HAS_GPU = bool(torch.cuda.device_count())
pytestmark = [pytest.mark.cuda] if HAS_GPU else []

PLAN = {"prompts": tiny.PROMPTS, "tokens": tiny.TOKENS}
OUR_SUM = {"GRAPHLIFE_ALL_REDUCE": "On", "GRAPHLIFE_ALL_REDUCE_MAX": "16KB"}
RUNNERS = ["boot/decode", "boot/draft", "boot/draft-extend"]
GENERATE, ONE_BY_ONE, RECAPTURE = ("generate", {}), ("one by one", {}), ("recapture", {})


def write_models(folder):
    return tiny.write_models(folder, draft_architecture="LlamaForCausalLMEagle", has_bias=True)


def serve(folder, steps, ranks=1, **arguments):
    """Checks every answer, and the shutdown. ``seen`` has each rank's view after each step."""
    references = {"target": write_models(folder), "update": tiny.write_update(folder)}
    reference = references["target"]
    done = launch(folder, ranks, steps=list(steps.values()), **PLAN, **arguments)
    assert done.returncode == 0, done.stdout[-6000:]
    seen = {}
    for number, (name, step) in enumerate(steps.items()):
        if step[0] == "update":
            reference = references[step[1]["model_path"]]
        if step in (GENERATE, ONE_BY_ONE):
            answers = json.loads((folder / f"tokens-{number}.json").read_text())
            assert [*map(len, answers)] == [tiny.TOKENS] * len(tiny.PROMPTS)
            assert tiny.shortfall(reference, answers) <= tiny.TOLERANCE, name
        files = (folder / f"seen-{number}-{rank}.json" for rank in range(ranks))
        seen[name] = [json.loads(file.read_text()) for file in files]
    lines = [line for line in done.stdout.splitlines() if "graphlife on rank" in line]
    assert len(lines) == ranks
    logs = [read_events(folder, rank) for rank in range(ranks)]
    for log in logs:
        recorded, released = (
            sorted(event["serial"] for event in log if event["event"] == f"resource.{what}")
            for what in ("recorded", "released")
        )
        assert recorded == released != []
    return SimpleNamespace(seen=seen, line=lines[0], logs=logs)


def owners(views, kind="graph"):
    (found,) = {frozenset(o for o, its, _ in view["resources"] if its == kind) for view in views}
    return sorted(found)


def replayed(views):
    (found,) = {frozenset(view["replays"]) for view in views}
    return sorted(found)


def alarms(log):
    return [event for event in log if event["level"] != "info"]


def assert_quiet(run):
    assert [alarms(log) for log in run.logs] == [[]] * len(run.logs)
    assert not any(view["findings"] for views in run.seen.values() for view in views)


def ran(before, after):
    """The channels on which kernels ran between two steps."""
    then, now = before[0]["epochs"], after[0]["epochs"]
    return sorted(channel for channel in then if now[channel] != then[channel])


@pytest.mark.cuda
def test_eagle_on_one_rank(tmp_path):
    run = serve(tmp_path, {"first": GENERATE}, options=EAGLE)
    assert owners(run.seen["first"]) == replayed(run.seen["first"]) == RUNNERS
    assert_quiet(run)


def failing(step, skip):
    return "recapture", {"fault": step, "skip": skip}


@pytest.fixture(scope="module")
def recaptures(tmp_path_factory):
    """A recapture opens three sessions: a poll, its transaction, and its runner's."""
    steps = {"boot": ("idle", {}), "first": GENERATE}
    steps |= {f"recapture {number}": RECAPTURE for number in range(10)} | {"tenth": GENERATE}
    for where, skip in (("open", 2), ("capture.end", 1), ("vote", 2)):
        steps |= {f"fails at {where}": failing(where, skip), f"after {where}": GENERATE}
    for cause in ("run_short_of_memory", "move_a_weight"):
        steps |= {cause: (cause, {}), f"fails by {cause}": failing("capture.end", 1)}
        steps |= {f"after {cause}": GENERATE, f"anew {cause}": RECAPTURE, f"end {cause}": GENERATE}
    return serve(tmp_path_factory.mktemp("recaptures"), steps, 2, env=OUR_SUM)


def test_two_ranks_decode_through_our_all_reduce(recaptures):
    boot, first = recaptures.seen["boot"], recaptures.seen["first"]
    assert "all-reduce (2 ranks, up to 16 KiB)" in recaptures.line
    assert " is off" not in recaptures.line
    assert owners(first) == replayed(first) == ["boot/decode"]
    assert "all_reduce#0 of boot/decode" in ran(boot, first)


def test_both_norms_of_a_layer_are_fused_with_their_all_reduce(recaptures):
    if Version(releases.installed()) < Version("0.5.22"):
        pytest.skip("this release has no hook point for it")
    assert "fused norm" in recaptures.line
    for log in recaptures.logs:
        calls = next(event["collectives"] for event in log if event["event"] == "capture.finished")
        # The embedding's sum has no residual, and the last layer's goes to the model's own norm.
        fused = sum(count for call, count in calls.items() if "with norm" in call)
        assert fused == sum(calls.values()) - 2 >= 3


def test_ten_recaptures_leak_nothing_and_raise_no_alarm(recaptures):
    seen = recaptures.seen
    assert owners(seen["tenth"]) == owners(seen["tenth"], "deferred") == ["recapture/decode"]
    assert replayed(seen["tenth"]) == ["recapture/decode"]
    for second, last in zip(seen["recapture 1"], seen["recapture 9"], strict=True):
        assert len(last["resources"]) == len(second["resources"]) and last["findings"] == []
        assert last["epochs"].keys() == second["epochs"].keys()
        assert last["stream"] == second["stream"]  # each would keep a pool's worth of blocks
        assert all(now <= then for now, then in zip(last["memory"], second["memory"], strict=True))
    for log in recaptures.logs:
        commits = [
            e for e in log if e["event"] == "session.committed" and e["session"] == "recapture"
        ]
        assert min(alarm["time"] for alarm in alarms(log)) > commits[9]["time"]


@pytest.mark.parametrize("where", ["open", "capture.end", "vote"])
def test_after_a_failed_recapture_all_ranks_serve_on_the_old_graphs(recaptures, where):
    before, after = recaptures.seen["tenth"], recaptures.seen[f"after {where}"]
    assert replayed(after) == ["recapture/decode"]
    for then, now in zip(before, after, strict=True):
        held = [
            [r for r in view["resources"] if r[0] == "recapture/decode"] for view in (then, now)
        ]
        assert held[0] == held[1] and now["findings"] == []
    blamed = {e["error"] for e in recaptures.logs[0] if e["event"] == "session.aborted"}
    assert f"rank 1 failed with InjectedFault: injected at {where} on rank 1" in blamed


@pytest.mark.parametrize("cause", ["run_short_of_memory", "move_a_weight"])
def test_or_eagerly_if_one_rank_could_not_keep_them(recaptures, cause):
    after, end = recaptures.seen[f"after {cause}"], recaptures.seen[f"end {cause}"]
    assert owners(after) == replayed(after) == []
    assert owners(end) == replayed(end) == ["recapture/decode"]


def test_each_rank_says_how_it_goes_on_and_only_the_culprit_takes_the_blame(recaptures):
    for log in recaptures.logs:
        ways = [event["graphs"] for event in log if event["event"] == "adapter.recovered"]
        assert ways == [True] * 3 + [False] * 2
    assert "session.failed" not in {event["event"] for event in recaptures.logs[0]}


def update(path, *rebinding_ranks):
    return {
        "ask": ("ask", {"files": [f"rebind-{rank}" for rank in rebinding_ranks]}),
        "load": ("update", {"model_path": path}),
    }


@pytest.fixture(scope="module")
def updates(tmp_path_factory):
    """Each case ends with a batch, whose tokens `serve` checks against the newest weights."""
    asleep, awake = ("release", {}), ("resume", {"tags": ["kv_cache", "cuda_graph"]})
    cases = {"boot": {}, "in place": update("update")}
    cases |= {f"update {n}": update("update" if n % 2 else "target", 0, 1) for n in range(10)}
    cases["one rank"] = update("target", 1)
    cases["buckets"] = {
        f"{name} {bucket}": step
        for bucket in range(3)
        for name, step in update("update", 0).items()
    }
    cases["half awake"] = {
        "sleep": asleep,
        "weights": ("resume", {"tags": ["weights"]}),
        **update("target", 0, 1),
        "cache": awake,
    }
    cases["in flight"] = {
        "ask": ("ask", {"files": ["rebind-0", "rebind-1"]}),
        "arm": ("update_in_flight", {"path": "target"}),
    }
    cases["idle again"] = {}
    cases["fails"] = {"arm": ("fail_the_next_capture", {}), **update("update", 0, 1)}
    steps = {}
    for case, its in cases.items():
        steps |= {f"{case}: {name}": step for name, step in its.items()} | {case: GENERATE}
    env = OUR_SUM | ({"LD_LIBRARY_PATH": library_path_with_cuda()} if HAS_GPU else {})
    saver = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    return serve(tmp_path_factory.mktemp("updates"), steps, 2, options=saver, env=env)


def named(log, name):
    return [event for event in log if event["event"] == name]


def test_an_update_in_place_keeps_the_graphs(updates):
    assert owners(updates.seen["in place"]) == replayed(updates.seen["in place"]) == ["boot/decode"]


@pytest.mark.parametrize("case", ["update 0", "one rank", "buckets", "half awake", "idle again"])
def test_after_an_update_that_rebinds_all_ranks_serve_with_new_graphs(updates, case):
    assert owners(updates.seen[case]) == replayed(updates.seen[case]) == ["recapture/decode"]
    assert [view["findings"] for view in updates.seen[case]] == [[], []]


def test_ten_updates_leave_the_ledger_and_memory_flat(updates):
    for second, last in zip(updates.seen["update 1"], updates.seen["update 9"], strict=True):
        assert len(last["resources"]) == len(second["resources"])
        assert last["memory"][0] == 0  # replaced weights
        assert all(now <= then for now, then in zip(last["memory"], second["memory"], strict=True))


def test_each_update_costs_one_recapture_however_many_buckets_it_has(updates):
    for log in updates.logs:
        assert len(named(log, "adapter.dropped")) == 15
        assert len(named(log, "adapter.recaptured")) == 14
        assert named(log, "adapter.dropped")[10]["reason"].startswith("on rank 1, graph ")


@pytest.mark.parametrize("case", ["in flight", "fails"])
def test_it_serves_eagerly_while_requests_are_in_flight_and_after_a_failure(updates, case):
    assert owners(updates.seen[case]) == replayed(updates.seen[case]) == []
    for log in updates.logs:
        (eager,) = named(log, "adapter.eager")
        assert eager["level"] == "error" and "injected at capture.end on rank 1" in eager["reason"]


PREFILL_GRAPHS = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [4, 16, 64]}
if not HAS_GPU:
    PREFILL_GRAPHS["cuda_graph_config"] = {
        "prefill": {"backend": "full", "full_prefill_max_req": 4}
    }
HEALTHY = {"greedy": ONE_BY_ONE, "sampled": ("one by one", {"temperature": 1.0})}


def freeze(mode, size=None):
    return "freeze_the_metadata", {"mode": mode, "size": size}


def checked(log, session):
    """The graphs that have passed a check at their first replay."""
    passed = named(log, "graph.checked")
    return {e["graph"] for e in passed if (e["session"], e["replay"]) == (session, 1)}


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two ranks"])
def checks(request, tmp_path_factory):
    """Single requests, which always make the same batches; then a fault in a graph not yet used."""
    folder, ranks = tmp_path_factory.mktemp("checks"), request.param
    steps = HEALTHY | {"plant": freeze("DECODE", 4), "faulty": GENERATE, "retired": GENERATE}
    how = {"options": PREFILL_GRAPHS | {"random_seed": 1}, "env": OUR_SUM if ranks > 1 else {}}
    run = serve(folder, steps | {"others": ONE_BY_ONE}, ranks, **how)
    return SimpleNamespace(**vars(run), folder=folder, ranks=ranks, **how)


def test_healthy_graphs_pass_their_checks_and_give_the_tokens_of_unchecked_ones(checks, tmp_path):
    assert "check against eager, " in checks.line
    for log in checks.logs:
        assert len(checked(log, "boot/prefill")) >= 2 and checked(log, "boot/decode")
    env = checks.env | {"GRAPHLIFE_CHECK": "off"}
    unchecked = serve(tmp_path, HEALTHY, checks.ranks, options=checks.options, env=env)
    assert named(unchecked.logs[0], "graph.checked") == []
    for name in ("tokens-0.json", "tokens-1.json"):
        assert (checks.folder / name).read_text() == (tmp_path / name).read_text()


def test_frozen_metadata_is_found_at_the_first_replay_and_only_that_graph_is_retired(checks):
    """`serve` has compared every step's tokens, and a replay of the retired graph would raise."""
    for log in checks.logs:
        (alarm,) = alarms(log)
        assert (alarm["event"], alarm["session"]) == ("graph.diverged", "boot/decode")
        assert alarm["replay"] == 1
    assert "boot/decode" in replayed(checks.seen["others"])


@pytest.mark.skipif(HAS_GPU, reason="breakable prefill graphs have no metadata of their own")
def test_a_fault_in_verify_and_prefill_graphs_is_found(tmp_path):
    """The CPU's stand-ins draft only one token. For a prompt of one, a frozen length is right."""
    options = (
        EAGLE | PREFILL_GRAPHS | {"speculative_num_steps": 1, "speculative_num_draft_tokens": 2}
    )
    options["enable_return_hidden_states"] = True  # else 0.5.17 has no full prefill for EAGLE
    steps = {"plant": freeze("EXTEND"), "healthy verify": ONE_BY_ONE}
    steps |= {"plant again": freeze("TARGET_VERIFY", 4), "faulty": GENERATE}
    run = serve(tmp_path, steps, options=options)
    assert "check against eager (but not the draft's graphs)" in run.line
    assert checked(run.logs[0], "boot/decode")
    found = [(e["event"], e["session"], e["replay"]) for e in alarms(run.logs[0])]
    assert found.count(("graph.diverged", "boot/decode", 1)) == 1
    assert found.count(("graph.diverged", "boot/prefill", 1)) == len(found) - 1 >= 2


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_no_token_is_sent_from_a_broken_step(tmp_path, is_overlapped):
    """Rank 1 is late for the last step, so no later replay can raise in time."""
    write_models(tmp_path)
    (tmp_path / "impatient").touch()
    steps = [GENERATE, ("ask", {"files": ["late-1"]}), ("generate", {"max_new_tokens": 2})]
    options = {"disable_overlap_schedule": not is_overlapped}
    done = launch(tmp_path, 2, options=options, env=OUR_SUM, steps=steps, **PLAN)
    assert [file.name for file in tmp_path.glob("tokens-*")] == ["tokens-0.json"]
    assert done.returncode and "ChannelBroken" in done.stdout
    assert named(read_events(tmp_path, 0), "channel.broken")[0]["peer"] == 1


@pytest.mark.parametrize("options", [pytest.param(EAGLE, marks=pytest.mark.cuda), {}])
def test_release_and_resume(tmp_path, options):
    env = {**OUR_SUM, "SGLANG_MEMORY_SAVER_CUDA_GRAPH": "1"}
    if HAS_GPU:
        env["LD_LIBRARY_PATH"] = library_path_with_cuda()
    saver = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    tags = "weights", "cuda_graph", "kv_cache"
    steps = {"first": GENERATE, "release": ("release", {})}
    steps |= {tag: ("resume", {"tags": [tag]}) for tag in tags} | {"again": GENERATE}
    run = serve(tmp_path, steps, 2, options=saver | options, env=env)

    states = [[view["states"] for view in run.seen[step]] for step in ("release", *tags)]
    assert states == [[["suspended"]] * 2] * 3 + [[["committed"]] * 2]
    expected = RUNNERS if options else ["boot/decode"]
    assert replayed(run.seen["again"]) == expected
    channels = {f"all_reduce#0 of {owner}" for owner in expected}
    assert channels <= set(ran(run.seen["kv_cache"], run.seen["again"]))
    assert [(tmp_path / f"inherited-{rank}.txt").read_text() for rank in range(2)] == ["0", "0"]
    assert_quiet(run)


def test_the_dcp_hooks_give_the_results_of_sglangs_own_functions(tmp_path):
    """The CPU's attention knows nothing of DCP, so only a GPU goes on to decode with it."""
    steps = {"compare": ("compare_dcp", {})} | ({"first": GENERATE} if HAS_GPU else {})
    run = serve(tmp_path, steps, 2, options={"dcp_size": 2}, env={"GRAPHLIFE_DCP": "1"})
    assert "DCP (2 ranks, up to 4 tokens)" in run.line
    for rank in range(2):
        rows = json.loads((tmp_path / f"dcp-{rank}.json").read_text())
        assert len(rows) == 20
        for row in rows:
            assert all(theirs == ours for theirs, ours in row["forms"]), row
            assert row["error"] <= (0 if "gather" in row["name"] else 4e-3), row  # 2 ulp at 4
            assert row["ran"] == [False, row["tokens"] <= 4], row
    if HAS_GPU:
        assert "dcp#0 of boot/decode" in ran(*run.seen.values())
    assert_quiet(run)


@pytest.mark.cuda
def test_a_recapture_that_strands_a_peers_nccl_kernel_ends_on_every_rank(tmp_path):
    write_models(tmp_path)
    done = launch(tmp_path, 2, steps=[("spoil_the_next_forward", {}), RECAPTURE])
    files = [tmp_path / f"raised-{rank}.txt" for rank in range(2)]
    assert done.returncode and all("Restart the engine" in file.read_text() for file in files)
    failed = next(e for e in read_events(tmp_path, 1) if e["event"] == "session.failed")
    assert "in a warm-up" in failed["error"]
    assert max(file.stat().st_mtime for file in files) - failed["time"] < 60  # of 1800


def test_a_fault_on_one_rank_reaches_all(tmp_path):
    """The runner's next barrier is where a peer would otherwise wait, for half an hour."""
    write_models(tmp_path)
    options, graphs_before = (EAGLE, 4) if HAS_GPU else ({}, 1)
    done = launch(tmp_path, 2, options=options, env=OUR_SUM, fault=graphs_before, steps=[])
    ended = time.time()
    assert done.returncode and "injected at capture.end on rank 1" in done.stdout
    peer, culprit = (read_events(tmp_path, rank) for rank in range(2))
    failed = next(event for event in culprit if event["event"] == "session.failed")
    aborted = next(event for event in peer if event["event"] == "session.aborted")
    assert failed["session"] == aborted["session"] == ("boot/draft" if HAS_GPU else "boot/decode")
    assert (aborted["culprit"], aborted["error"]) == (1, f"rank 1 failed with {failed['error']}")
    assert ended - failed["time"] < 60  # of 1800

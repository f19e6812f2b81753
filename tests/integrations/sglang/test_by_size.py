"""Late capture and skipping in the real SGLang. `serve` checks the tokens of every step."""

import pytest

from tests.integrations.sglang.test_engine import (
    EAGLE,
    GENERATE,
    HAS_GPU,
    ONE_BY_ONE,
    OUR_SUM,
    PREFILL_GRAPHS,
    alarms,
    named,
    owners,
    pytestmark,  # noqa: F401
    replayed,
    serve,
    update,
)
from tests.support.helpers import library_path_with_cuda

LAZY, SKIP = {"GRAPHLIFE_CAPTURE": "lazy"}, {"GRAPHLIFE_ON_ERROR": "skip"}
GUARD = "guard_live_state", {}


def sizes(log, event):
    return [f"{each['session']} {each['graph'].partition('/')[2]}" for each in named(log, event)]


@pytest.fixture(scope="module")
def lazy(tmp_path_factory):
    """Rank 1 has no memory for prefills of 16 tokens. Single requests come only after a sleep.

    By then a prefill graph has replayed, and has left live slots in the buffers of later warm-ups.
    """
    (folder := tmp_path_factory.mktemp("lazy")).joinpath("short-1").write_text("16")
    steps = {"boot": GUARD, "first": GENERATE, "again": GENERATE}
    steps |= {"release": ("release", {}), "resume": ("resume", {}), "awake": ONE_BY_ONE}
    steps |= update("update", 0, 1) | {"updated": GENERATE}
    env = LAZY | OUR_SUM | ({"LD_LIBRARY_PATH": library_path_with_cuda()} if HAS_GPU else {})
    saver = {"enable_memory_saver": True, "enable_weights_cpu_backup": True}
    options = PREFILL_GRAPHS | saver | {"disable_radix_cache": True}
    return serve(folder, steps, 2, options=options, env=env)


def test_graphs_are_captured_under_running_requests_and_spare_their_cache(lazy):
    assert "capture by size (late)" in lazy.line and owners(lazy.seen["boot"]) == []
    assert replayed(lazy.seen["first"]) == ["boot/decode", "guarded"]
    assert {"boot/decode", "boot/prefill"} <= {*replayed(lazy.seen["again"])}
    for log in lazy.logs:
        assert {"boot/decode 4", "boot/prefill 64"} <= {*sizes(log, "size.captured")}
        assert {each["session"] for each in named(log, "graph.checked")} >= {"boot/decode"}
        assert named(log, "graph.diverged") == []


def test_a_runner_has_one_channel_for_all_its_late_graphs(lazy):
    for view in lazy.seen["awake"]:
        kinds = [kind for owner, kind, _ in view["resources"] if owner == "boot/decode"]
        assert (kinds.count("channel"), view["findings"]) == (1, []) and kinds.count("graph") >= 2


def test_both_ranks_leave_out_the_size_for_which_one_has_no_memory(lazy):
    for log in lazy.logs:
        assert "boot/prefill 16" not in sizes(log, "size.captured")
        assert sizes(log, "size.skipped")[0] == "boot/prefill 16"
        assert named(log, "size.skipped")[0]["culprit"] == 1 and not named(log, "channel.broken")


def test_sizes_are_captured_after_a_sleep_and_again_after_a_weight_update(lazy):
    for log in lazy.logs:
        resumed = named(log, "session.resumed")[0]["sequence"]
        assert "boot/decode 1" in sizes(log[resumed:], "size.captured")
    assert "recapture/decode" in replayed(lazy.seen["updated"])
    assert all(owner.startswith("recapture/") for owner in owners(lazy.seen["updated"]))


def test_verify_graphs_are_captured_late_beside_a_draft(tmp_path):
    options = EAGLE | {"speculative_num_steps": 1, "speculative_num_draft_tokens": 2}
    steps = {"boot": GUARD, "batch": GENERATE, "alone": ONE_BY_ONE}
    run = serve(tmp_path, steps, options=options, env=LAZY)
    assert {"boot/decode 1", "boot/decode 4"} <= {*sizes(run.logs[0], "size.captured")}
    assert "boot/decode" in replayed(run.seen["alone"]) and alarms(run.logs[0]) == []


def test_a_boot_goes_on_without_the_size_that_fails_between_sglangs_own_collectives(tmp_path):
    (tmp_path / "short-1").write_text("4")
    run = serve(tmp_path, {"batch": GENERATE, "alone": ONE_BY_ONE}, 2, env=SKIP)
    assert "boot/decode has skipped full/4" in (tmp_path / "output.txt").read_text()
    for log in run.logs:
        assert sizes(log, "size.captured") == ["boot/decode 2", "boot/decode 1"]
        assert [(each["event"], each["culprit"]) for each in alarms(log)] == [("size.skipped", 1)]
    assert replayed(run.seen["alone"]) == ["boot/decode"]

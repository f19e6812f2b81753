"""What the adapters make of every supported release, by the snapshots of the real wheels."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from graphlife import GraphlifeError
from graphlife.core.sizes import Policy
from graphlife.engine import hook_points
from graphlife.engine.adapter import Adapter
from graphlife.engine.features import FeatureSet
from graphlife.engine.hook_points import HookPoint
from graphlife.engine.settings import EngineSettings
from graphlife_sglang import releases as sglang
from graphlife_vllm import releases as vllm
from tests.support import snapshots

EVERYTHING = EngineSettings(is_strict=True, all_reduce=True, dcp=True, policy=Policy(True, True))
COMMON = {"capture", "custom all-reduce guard", "sleep", "shutdown", "all-reduce", "DCP"}
COMMON |= {
    "weight updates",
    "output check",
    "check against eager",
    "capture by size",
    "step counts",
}
RELEASES = [("vllm", r) for r in vllm.TESTED] + [("sglang", r) for r in sglang.TESTED]


@pytest.fixture
def look_at(monkeypatch):
    """Have the adapters look at a snapshot. Returns its hook points, which a test may change."""

    def look_at(engine, release):
        found = snapshots.load(engine, release)["seams"]
        monkeypatch.setattr(
            hook_points, "parameters_of", lambda path: found[path] and found[path].split()
        )
        return found

    return look_at


def check(engine, release, tested, points, settings):
    return Adapter(engine, lambda: release, tested, {}, logging.getLogger()).check(points, settings)


def between(release, first, end="99"):
    return Version(first) <= Version(release) < Version(end)


def test_there_is_a_snapshot_of_each_supported_release_and_of_each_hook_point():
    stored = sorted(path.stem for path in snapshots.FOLDER.iterdir())
    assert stored == sorted(f"{engine}-{release}" for engine, release in RELEASES)
    for engine, release in RELEASES:
        assert snapshots.load(engine, release)["seams"].keys() == {
            *snapshots.hook_point_paths(engine)
        }


def test_every_hook_point_has_a_wrapper_unless_the_adapter_only_calls_it():
    def unwrapped(table):
        return {name for name, point in table.items() if point.wrapper is None}

    assert unwrapped(vllm.HOOK_POINTS) == {
        *("abort_nccl", "make_workspace", "mask", "rpc", "unlock", "has_workspace", "registry"),
        "compiler_pass",
    }
    assert unwrapped(sglang.HOOK_POINTS) == {
        "attention",
        "free_memory",
        "capture_mode",
        "is_capture_mode",
    }


@pytest.mark.parametrize("release", vllm.TESTED)
def test_vllm(look_at, release):
    look_at("vllm", release)
    found = check("vLLM", release, vllm.TESTED, vllm.ALL_HOOK_POINTS, EVERYTHING)
    own = {"start", "profiling", "workspace", "encoder graphs", "breakable graphs", "metrics"}
    own.add("fused norm")
    v1 = {"V1 capture"} if between(release, "0.26", "0.34") else set()
    assert (set(found.on), found.off, found.unknown) == (COMMON | own | v1, {}, {})

    combine = vllm.HOOK_POINTS["combine"]
    assert ("ops.dcp:" in combine.locate()) == between(release, "0.29")
    assert (
        vllm.HOOK_POINTS["mask"].is_needed()
        == combine.takes("seq_lens")
        == between(release, "0.28")
    )
    assert vllm.HOOK_POINTS["discard"].is_needed() == between(release, "0.31")
    for sleeps in (False, True):
        config = SimpleNamespace(model_config=SimpleNamespace(enable_sleep_mode=sleeps))
        assert vllm.pauses_nccl_buffers(config) == (sleeps and between(release, "0.32"))


@pytest.mark.parametrize("release", sglang.TESTED)
def test_sglang(look_at, release):
    look_at("sglang", release)
    found = check("SGLang", release, sglang.TESTED, sglang.ALL_HOOK_POINTS, EVERYTHING)
    own = {"launch", "start", "recapture", "autotuning", "graph dedup"}
    own |= {"fused norm"} if between(release, "0.5.22") else set()
    assert (set(found.on), found.off, found.unknown) == (COMMON | own, {}, {})
    assert sglang.RESOLVED_VIEW.is_needed() == between(release, "0.5.19")
    assert sglang.HOOK_POINTS["autotune_v2"].is_needed() == between(release, "1.0")


@pytest.mark.parametrize(("engine", "release"), RELEASES)
def test_what_the_hooks_read_is_there(engine, release):
    missing = snapshots.load(engine, release)["missing_attributes"]
    if engine == "vllm" and between(release, "0.26", "0.28"):  # MLA layers have no DCP manager
        missing = [path for path in missing if "dcpmanager" not in path.lower().replace("_", "")]
    if engine == "vllm" and between(release, "0.34"):  # the V1 runner is gone
        missing = [p for p in missing if not re.search("gpu_model_runner|cudagraph_dispatcher", p)]
    if engine == "sglang" and between(release, "0.5.17", "0.5.22"):  # there is no fused norm
        missing = [path for path in missing if "layer_boundary" not in path]
    assert missing == []


def line_of(found, caplog):
    found.log(logging.getLogger("engine"))
    (record,) = (record for record in caplog.records if record.name == "engine")
    assert record.levelname == "WARNING"
    return record.getMessage()


def test_an_unknown_release_is_named_with_what_stays_off(look_at, caplog):
    look_at("vllm", vllm.TESTED[-1])[vllm.HOOK_POINTS["discard"].path] = "self level tags"
    line = line_of(
        check("vLLM", "9.0", vllm.TESTED, vllm.ALL_HOOK_POINTS, EngineSettings()), caplog
    )
    assert "; sleep is off: vllm.v1.worker.gpu_worker:Worker.discard takes (self, level" in line
    assert "; vLLM 9.0 is unknown, so a feature whose hooks have changed stays off" in line


def test_our_kernels_stay_off_in_a_release_whose_outputs_cannot_be_checked(look_at, caplog):
    look_at("vllm", vllm.TESTED[-1])[vllm.HOOK_POINTS["output"].path] = None
    settings = EngineSettings(all_reduce=True)
    line = line_of(check("vLLM", "9.0", vllm.TESTED, vllm.ALL_HOOK_POINTS, settings), caplog)
    assert "get_output is missing; all-reduce is off: it needs output check" in line


def test_no_output_is_checked_unless_our_kernels_are_asked_for(look_at):
    look_at("sglang", sglang.TESTED[-1])
    found = check("SGLang", "1.0.1", sglang.TESTED, sglang.ALL_HOOK_POINTS, EngineSettings())
    assert "output check" not in [*found.on, *found.off]


def test_in_strict_mode_an_unknown_release_stops_the_boot_although_it_has_every_hook_point(look_at):
    look_at("sglang", sglang.TESTED[-1])
    check("SGLang", f"{sglang.TESTED[-1]}+cu129", sglang.TESTED, sglang.ALL_HOOK_POINTS, EVERYTHING)
    with pytest.raises(GraphlifeError, match=r"does not know SGLang 9.0.*unset GRAPHLIFE_STRICT"):
        check("SGLang", "9.0", sglang.TESTED, sglang.ALL_HOOK_POINTS, EVERYTHING)


def test_an_unknown_torch_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git1")
    line = line_of(check("vLLM", vllm.TESTED[0], vllm.TESTED, [], EngineSettings()), caplog)
    assert "torch 3.0.0a0+git1 is unknown" in line
    with pytest.raises(GraphlifeError, match="does not know torch 3"):
        check("vLLM", vllm.TESTED[0], vllm.TESTED, [], EVERYTHING)


def test_an_unknown_device_switches_everything_off_aloud(caplog):
    found = FeatureSet("vLLM", False, ["capture"])
    found.refuse_device("xpu")
    assert line_of(found, caplog).endswith(
        ": nothing; the device 'xpu' is unknown, so every feature stays off"
    )
    with pytest.raises(GraphlifeError, match="does not know the device 'xpu'"):
        FeatureSet("vLLM", True, []).refuse_device("xpu")


def test_an_optional_hook_point_may_be_absent_but_not_broken(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import a_package_that_is_not_there")
    monkeypatch.syspath_prepend(tmp_path)
    for path in ("json.gone:f", "json:gone", "json:JSONDecoder.gone"):
        assert not HookPoint("feature", path, is_optional=True).is_needed()
        assert HookPoint("feature", path).missing_reason() == f"{path} is missing"
    assert (
        "cannot be imported" in HookPoint("feature", "needy:f", is_optional=True).missing_reason()
    )

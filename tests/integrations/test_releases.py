"""What the adapters make of every supported release, by the snapshots of the real wheels."""

import logging
from types import SimpleNamespace

import pytest
import torch
from packaging.version import Version

from graphlife import GraphlifeError
from graphlife.engine import Seam, Settings, hook_points, survey
from graphlife_sglang import plugin as sglang_plugin
from graphlife_sglang import releases as sglang
from graphlife_vllm import plugin as vllm_plugin
from graphlife_vllm import releases as vllm
from tests.support import snapshots

EVERYTHING = Settings(is_strict=True, all_reduce=True, dcp=True)
COMMON = {"capture", "custom all-reduce guard", "sleep", "shutdown", "all-reduce", "DCP"}
RELEASES = [("vllm", r) for r in vllm.TESTED] + [("sglang", r) for r in sglang.TESTED]


@pytest.fixture
def look_at(monkeypatch):
    """Have the adapters look at a snapshot. Returns its seams, which a test may change."""

    def look_at(engine, release):
        found = snapshots.load(engine, release)["seams"]
        monkeypatch.setattr(
            hook_points, "parameters_of", lambda path: found[path] and found[path].split()
        )
        return found

    return look_at


def between(release, first, end="99"):
    return Version(first) <= Version(release) < Version(end)


def test_there_is_a_snapshot_of_each_supported_release_and_of_each_seam():
    stored = sorted(path.stem for path in snapshots.FOLDER.iterdir())
    assert stored == sorted(f"{engine}-{release}" for engine, release in RELEASES)
    for engine, release in RELEASES:
        assert snapshots.load(engine, release)["seams"].keys() == {*snapshots.seam_paths(engine)}


def test_every_hook_has_a_seam():
    assert vllm_plugin.HOOKS.keys() <= vllm.SEAMS.keys()
    assert sglang_plugin.HOOKS.keys() <= sglang.SEAMS.keys()


@pytest.mark.parametrize("release", vllm.TESTED)
def test_vllm(look_at, release):
    look_at("vllm", release)
    found = survey("vLLM", release, vllm.TESTED, vllm.all_seams(), EVERYTHING)
    own = {"start", "profiling", "workspace", "encoder graphs", "breakable graphs"}
    v1 = {"V1 capture"} if between(release, "0.26", "0.34") else set()
    assert (set(found.on), found.off, found.unknown) == (COMMON | own | v1, {}, {})

    combine = vllm.SEAMS["combine"]
    assert ("ops.dcp:" in combine.place()) == between(release, "0.29")
    assert vllm.SEAMS["mask"].is_needed() == combine.takes("seq_lens") == between(release, "0.28")
    assert vllm.SEAMS["discard"].is_needed() == between(release, "0.31")
    for sleeps in (False, True):
        config = SimpleNamespace(model_config=SimpleNamespace(enable_sleep_mode=sleeps))
        assert vllm.pauses_nccl_buffers(config) == (sleeps and between(release, "0.32"))


@pytest.mark.parametrize("release", sglang.TESTED)
def test_sglang(look_at, release):
    look_at("sglang", release)
    found = survey("SGLang", release, sglang.TESTED, sglang.all_seams(), EVERYTHING)
    own = {"launch", "start", "recapture", "autotuning", "graph dedup"}
    assert (set(found.on), found.off, found.unknown) == (COMMON | own, {}, {})
    assert sglang.RESOLVED_VIEW.is_needed() == between(release, "0.5.19")
    assert sglang.SEAMS["autotune_v2"].is_needed() == between(release, "1.0")


@pytest.mark.parametrize(("engine", "release"), RELEASES)
def test_what_the_hooks_read_is_there(engine, release):
    missing = snapshots.load(engine, release)["missing_attributes"]
    if engine == "vllm" and between(release, "0.26", "0.28"):  # MLA layers have no DCP manager
        missing = [path for path in missing if "dcpmanager" not in path.lower().replace("_", "")]
    assert missing == []


def line_of(found, caplog):
    found.announce(logging.getLogger("engine"))
    (record,) = (record for record in caplog.records if record.name == "engine")
    assert record.levelname == "WARNING"
    return record.getMessage()


def test_an_unknown_release_is_named_with_what_stays_off(look_at, caplog):
    look_at("vllm", vllm.TESTED[-1])[vllm.SEAMS["discard"].path] = "self level tags"
    line = line_of(survey("vLLM", "9.0", vllm.TESTED, vllm.all_seams(), Settings()), caplog)
    assert "; sleep is off: vllm.v1.worker.gpu_worker:Worker.discard takes (self, level" in line
    assert "; vLLM 9.0 is unknown, so a feature whose hooks have changed stays off" in line


def test_in_strict_mode_an_unknown_release_stops_the_boot_although_it_has_every_seam(look_at):
    look_at("sglang", sglang.TESTED[-1])
    survey("SGLang", f"{sglang.TESTED[-1]}+cu129", sglang.TESTED, sglang.all_seams(), EVERYTHING)
    with pytest.raises(GraphlifeError, match=r"does not know SGLang 9.0.*unset GRAPHLIFE_STRICT"):
        survey("SGLang", "9.0", sglang.TESTED, sglang.all_seams(), EVERYTHING)


def test_an_unknown_torch_is_named(monkeypatch, caplog):
    monkeypatch.setattr(torch, "__version__", "3.0.0a0+git1")
    line = line_of(survey("vLLM", vllm.TESTED[0], vllm.TESTED, [], Settings()), caplog)
    assert "torch 3.0.0a0+git1 is unknown" in line
    with pytest.raises(GraphlifeError, match="does not know torch 3"):
        survey("vLLM", vllm.TESTED[0], vllm.TESTED, [], EVERYTHING)


def test_an_unknown_device_switches_everything_off_aloud(caplog):
    found = hook_points.Survey("vLLM", False, ["capture"])
    found.refuse_device("xpu")
    assert line_of(found, caplog).endswith(
        ": nothing; the device 'xpu' is unknown, so every feature stays off"
    )
    with pytest.raises(GraphlifeError, match="does not know the device 'xpu'"):
        hook_points.Survey("vLLM", True, []).refuse_device("xpu")


def test_an_optional_seam_may_be_absent_but_not_broken(tmp_path, monkeypatch):
    (tmp_path / "needy.py").write_text("import a_package_that_is_not_there")
    monkeypatch.syspath_prepend(tmp_path)
    for path in ("json.gone:f", "json:gone", "json:JSONDecoder.gone"):
        assert not Seam("feature", path, is_optional=True).is_needed()
        assert Seam("feature", path).trouble() == f"{path} is missing"
    assert "cannot be imported" in Seam("feature", "needy:f", is_optional=True).trouble()

"""The adapter against the real vLLM wheel, without a GPU: loading, and every seam."""

import importlib.util
import json

import pytest
from helpers import python

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

LOAD = """
import json, sys
import torch
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.v1.worker.worker_base import WorkerWrapperBase
is_hooked = "graphlife" in WorkerWrapperBase.init_device.__code__.co_filename
"""
HOOK = """
from graphlife.adapters import Settings
from graphlife_vllm import plugin, releases
seams = releases.seams(releases.installed())
{change}
found = plugin.hook(Settings.from_environment())
def is_ours(seam):
    return not seam.trouble() and "graphlife" in seam.find().__code__.co_filename
hooked = [name for name, seam in seams.items() if is_ours(seam)]
"""
EVERYTHING = {"GRAPHLIFE": "1", "GRAPHLIFE_ALL_REDUCE": "1", "GRAPHLIFE_DCP": "1"}
RENAME = "del importlib.import_module('vllm.v1.worker.gpu_worker').Worker.wake_up"
RESHAPE = """
from vllm.v1.worker.workspace import WorkspaceManager
WorkspaceManager._ensure_workspace_size = lambda self, lane, nbytes: None
"""


def in_vllm(program, answer, status=0, **env):
    env = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "GRAPHLIFE": "", **env}
    program = f"import importlib\n{LOAD}{program}\nprint(json.dumps({answer}))"
    done = python("-c", program, env=env, status=status, timeout=300)
    return done.stderr if status else json.loads(done.stdout.splitlines()[-1])


def test_installed_but_off_it_does_nothing():
    answer = "[is_hooked, 'graphlife_vllm' in sys.modules, 'graphlife' in sys.modules]"
    assert in_vllm("", answer) == [False, True, False]


def test_every_seam_is_there_and_is_hooked():
    program = f"""
is_light = 'vllm.v1.worker.gpu_worker' not in sys.modules and not torch.cuda.is_initialized()
{HOOK.format(change="import vllm.v1.attention.backends.flash_attn as backend")}
expected = [name for name in seams if name in plugin.HOOKS]
is_imported_too = backend.cp_lse_ag_out_rs is seams["combine"].find()
"""
    answer = "[is_hooked, is_light, is_imported_too, found.off, found.engine, hooked, expected]"
    *flags, off, engine, hooked, expected = in_vllm(program, answer, **EVERYTHING)
    assert flags == [True] * 3 and off == {} and "untested" not in engine
    assert hooked == expected and {"capture_model", "all_reduce", "combine"} <= set(hooked)


def test_a_seam_that_has_changed_is_named_and_only_its_feature_stays_off():
    program = HOOK.format(change=RENAME + RESHAPE)
    off, hooked = in_vllm(program, "[found.off, hooked]", GRAPHLIFE="on")
    assert off.keys() == {"sleep", "workspace"}
    assert "Worker.wake_up is missing" in off["sleep"]
    assert "takes (self, lane, nbytes), not (self, required_bytes)" in off["workspace"]
    assert "capture_model" in hooked and not {"sleep", "all_reduce"} & set(hooked)


def test_in_strict_mode_it_stops_the_boot():
    error = in_vllm(HOOK.format(change=RENAME), "0", 1, GRAPHLIFE="1", GRAPHLIFE_STRICT="true")
    assert "sleep: vllm.v1.worker.gpu_worker:Worker.wake_up is missing" in error


def test_a_bad_setting_stops_vllms_loader():
    assert "GRAPHLIFE is 'maybe'. It accepts 1, true" in in_vllm("", "0", 1, GRAPHLIFE="maybe")

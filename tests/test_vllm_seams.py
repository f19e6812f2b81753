"""The adapter against the real vLLM wheel, without a GPU: loading, and every seam."""

import importlib
import importlib.util
import inspect
import json
import pkgutil

import pytest
import snapshots
import torch
from forks import forked
from helpers import python

from graphlife import GraphlifeError
from graphlife.adapters import Settings
from graphlife.cli.doctor import engines
from graphlife_vllm import releases

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM: run `make test-vllm`", allow_module_level=True)

pytestmark = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="a fork cannot use a GPU")

SEAMS = {}
OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
EVERYTHING = {"GRAPHLIFE": "1", "GRAPHLIFE_ALL_REDUCE": "1", "GRAPHLIFE_DCP": "1"}


@pytest.fixture(scope="module", autouse=True)
def imported():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OFFLINE.items():
            patch.setenv(name, value)
        SEAMS.update({name: seam for name, seam in releases.SEAMS.items() if seam.is_needed()})
        yield


def load():
    pkgutil.resolve_name("vllm.plugins:load_general_plugins")()


def hook():
    return importlib.import_module("graphlife_vllm.plugin").hook(Settings.from_environment())


def hooked():
    return {name for name, seam in SEAMS.items() if not seam.trouble() and seam.is_hooked()}


def rename_wake_up():
    del pkgutil.resolve_name("vllm.v1.worker.gpu_worker:Worker").wake_up


def after_loading(answer, **env):
    """In a process that has imported nothing else."""
    load = "import json, sys, torch, vllm.plugins; vllm.plugins.load_general_plugins()"
    base = "from vllm.v1.worker.worker_base import WorkerWrapperBase as Base"
    is_hooked = "'graphlife' in Base.init_device.__code__.co_filename"
    done = python("-c", f"{load}; {base}; print(json.dumps([{is_hooked}, {answer}]))", env=env)
    return json.loads(done.stdout.splitlines()[-1])


def test_installed_but_off_it_does_nothing():
    answer = "'graphlife_vllm' in sys.modules, 'graphlife' in sys.modules"
    assert after_loading(answer, GRAPHLIFE="") == [False, True, False]


def test_loading_imports_no_worker_and_starts_no_cuda():
    answer = "'vllm.v1.worker.gpu_worker' in sys.modules, torch.cuda.is_initialized()"
    assert after_loading(answer, **EVERYTHING) == [True, False, False]


def test_the_doctor_counts_the_seams_and_names_what_is_missing():
    @forked(VLLM_PLUGINS="other")
    def _():
        (whole,) = engines.seams("vllm")
        assert whole.status == "ok" and f"{len(SEAMS) + 1} of {len(SEAMS) + 1} seams" in whole.text
        rename_wake_up()
        count, sleep = engines.seams("vllm")
        assert "install vLLM 0.26.0" in count.remedy and "Worker.wake_up is missing" in sleep.text
        assert "VLLM_PLUGINS=other keeps the plugin out" in next(engines.installed()).text


def test_the_snapshot_is_what_this_release_has():
    assert snapshots.differences("vllm") == {}


def test_every_seam_is_there_and_is_hooked():
    @forked(**EVERYTHING)
    def _():
        backend = importlib.import_module("vllm.v1.attention.backends.flash_attn")
        load()
        found = hook()
        assert found.off == found.unknown == {}
        assert SEAMS.keys() - hooked() <= {"abort_nccl", "mask", "make_workspace"}
        assert backend.cp_lse_ag_out_rs is SEAMS["combine"].find()


def test_a_seam_that_has_changed_is_named_and_only_its_feature_stays_off():
    @forked(GRAPHLIFE="on")
    def _():
        rename_wake_up()
        manager = pkgutil.resolve_name("vllm.v1.worker.workspace:WorkspaceManager")
        manager._ensure_workspace_size = lambda self, lane, nbytes: None
        off = hook().off
        assert off.keys() == {"sleep", "workspace"}
        assert "Worker.wake_up is missing" in off["sleep"]
        assert "takes (self, lane, nbytes), not (self, required_bytes)" in off["workspace"]
        assert "capture_model" in hooked() and not {"sleep", "all_reduce"} & hooked()


def test_in_strict_mode_it_stops_the_boot():
    @forked(GRAPHLIFE="1", GRAPHLIFE_STRICT="true")
    def _():
        rename_wake_up()
        with pytest.raises(GraphlifeError) as raised:
            hook()
        assert "sleep: vllm.v1.worker.gpu_worker:Worker.wake_up is missing" in str(raised.value)


def test_a_bad_setting_stops_vllms_loader():
    @forked(GRAPHLIFE="maybe")
    def _():
        with pytest.raises(GraphlifeError, match=r"GRAPHLIFE is 'maybe'. It accepts 1, true"):
            load()


@pytest.mark.cpu
def test_the_dispatch_hooks_give_the_results_of_vllms_own_functions(run):
    on_cpu = {"TRITON_INTERPRET": "1", "VLLM_TARGET_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}

    @run(2, env=EVERYTHING | on_cpu)
    def _(me):
        from triton.runtime.interpreter import InterpretedFunction
        from vllm.distributed.device_communicators import base_device_communicator as base
        from vllm.distributed.parallel_state import GroupCoordinator

        from graphlife_vllm import plugin, rank

        InterpretedFunction.constexprs = property(  # vLLM counts those of a compiled kernel
            lambda kernel: [t for t in kernel.fn.__annotations__.values() if "constexpr" in str(t)]
        )
        group = GroupCoordinator([[0, 1]], me.rank, "gloo", use_device_communicator=False)
        via = base.DeviceCommunicatorBase(group.cpu_group, me.device, group.device_group)
        group.device_communicator, group.use_custom_op_call = via, False
        seams, settings = releases.SEAMS, Settings.from_environment()
        rank.start(settings, via, plugin.hook(settings).copy())
        (here,) = rank._ranks
        assert here.dispatch.connect_sum(group, via) is None
        assert here.dispatch.connect_dcp(group, via, group, 4, [(2, 64, 64)]) is None

        torch.manual_seed(me.rank)
        out, lse = torch.randn(3, 4, 64).half(), 3 * torch.randn(3, 4)
        q = out[:, :2].contiguous()
        assert torch.equal(seams["all_gather"].find()(via, q, 1), via.all_gather(q, 1))
        assert torch.equal(seams["all_reduce"].find()(via, q), via.all_reduce(q.clone()))
        variants = [{}, {"is_lse_base_on_e": False}]
        if seams["mask"].is_needed():  # rank 1 has no keys for the second request
            starts, lengths = torch.tensor([0, 1, 3]), torch.tensor([5, 1 - me.rank])
            variants.append({"seq_lens": lengths, "query_start_loc": starts})
        ours = seams["combine"].find()
        for options in ({"return_lse": True, **variant} for variant in variants):
            expected = inspect.unwrap(ours)(out.clone(), lse.clone(), group, **options)
            for shaped in (lse, lse[..., None]):
                # Without its gather, vLLM's function could not stand in for our kernel.
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(group, "all_gather", None)
                    found = ours(out, shaped, group, **options)
                torch.testing.assert_close(found, expected, atol=4e-3, rtol=0)
        rank.forget(here).close()

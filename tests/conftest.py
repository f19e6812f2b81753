"""Tests that take ``device`` or ``run`` have one body for the CPU and for CUDA."""

import contextlib
import functools
import logging
import multiprocessing.forkserver
import os

import pytest
import torch
import torch.distributed as dist

from graphlife import testing
from graphlife.comm.loader import load_kernels
from graphlife.core.consensus.store_group import store_group_of
from tests.support import ROOT
from tests.support.helpers import library_path_with_cuda
from tests.support.mps import shared_gpu


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.device_count():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("alone") and hasattr(item.config, "workerinput"):
        pytest.skip("needs the whole GPU: run it with `-m alone -n 0`")


def pytest_generate_tests(metafunc):
    if "device" not in metafunc.fixturenames:
        return
    alone = [pytest.mark.alone] if "run_together" in metafunc.fixturenames else []
    cuda = pytest.param("cuda", marks=[pytest.mark.cuda, *alone])
    if metafunc.definition.get_closest_marker("cuda"):
        devices = [cuda]
    elif metafunc.definition.get_closest_marker("cpu"):
        devices = ["cpu"]
    else:
        devices = ["cpu", cuda]
    metafunc.parametrize("device", devices)


@pytest.fixture(autouse=True)
def uncalibrated(monkeypatch, tmp_path):
    """A developer's own calibration must not steer the tests, nor a measurement."""
    monkeypatch.setenv("GRAPHLIFE_TUNING", "off")
    monkeypatch.setenv("GRAPHLIFE_CALIBRATION", str(tmp_path / "calibration.json"))


@pytest.fixture(params=["own", "foreign"])
def style(request, device):
    """Who drives a capture: ``CaptureSession.capture``, or ``torch.cuda.graph``."""
    if (device, request.param) == ("cpu", "foreign"):
        pytest.skip("only CUDA has foreign graphs")
    return request.param


@pytest.fixture(scope="session")
def forkserver():
    """Ranks are forked from it, and would else each spend seconds on imports."""
    more = [] if torch.cuda.device_count() else ["tests.support.preloaded"]
    multiprocessing.forkserver.set_forkserver_preload(
        ["graphlife._session", "graphlife.comm.dcp", "pytest", *more]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        multiprocessing.forkserver.ensure_running()


@pytest.fixture
def run(device, forkserver):
    """``@run(n)`` runs the function below it on ``n`` ranks at once, and yields their results."""

    def on_ranks(world_size=1, *, leaks=False, **options):
        def start(body):
            failures = []

            def note_audit_failure(record):
                """The audit only logs its own errors, which must not let a test pass."""
                if "the audit failed" in record.getMessage():
                    failures.append(record.getMessage())
                return True

            def main(me):
                torch.ones(1, device=me.device).add(1).item()
                if me.world_size > 1:  # start-up skew must not count against a test's deadline
                    if device == "cuda" and "XDG_CACHE_HOME" not in options.get("env", {}):
                        load_kernels(
                            "all_reduce", me.device, store_group_of(me.group, "the test"), 1
                        )
                    dist.all_reduce(torch.zeros(1, device=me.device))
                logging.getLogger("graphlife").addFilter(note_audit_failure)
                result = body(me)
                assert not failures
                if not leaks:
                    testing.assert_no_leaks()
                return result

            return testing.run_ranks(main, world_size, device=device, **options)

        return start

    return on_ranks


@pytest.fixture
def run_pausable(run):
    """Like ``run``, with NCCL and torch_memory_saver."""
    utils = pytest.importorskip("torch_memory_saver.utils")
    library = utils.get_binary_path_from_package("torch_memory_saver_hook_mode_preload")
    search = library_path_with_cuda()

    def on_ranks(world_size=1, *, env=None, backend="nccl", **options):
        env = {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": search, **(env or {})}
        return run(world_size, backend=backend, env=env, **options)

    return on_ranks


@pytest.fixture
def run_together(run, device):
    """Like ``run``, but ranks that share a GPU run at once, which races need. Never kill one."""
    with shared_gpu(8) if device == "cuda" else contextlib.nullcontext() as env:
        yield functools.partial(run, env=env, timeout=300)

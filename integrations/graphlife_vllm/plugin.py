"""Waits for a GPU worker to start, and then installs the table in `releases`."""

import functools
from typing import Any

from graphlife.engine.adapter import Adapter, is_nvidia
from graphlife.engine.features import CAPTURE, METRICS
from graphlife.engine.hook_points import Function
from graphlife.engine.serving import metrics
from graphlife.engine.settings import EngineSettings
from graphlife_vllm import rank, releases, serving, steps
from graphlife_vllm.rank import logger

ADAPTER = Adapter("vLLM", releases.installed, releases.TESTED, releases.HOOK_POINTS, logger)


@functools.cache
def load() -> None:
    if (settings := EngineSettings.from_environment()) is None:
        return
    if (entry := ADAPTER.check([releases.ENTRY], settings)).off:
        entry.log(logger)
    else:
        releases.ENTRY.wrap(functools.partial(_init_device, settings))
        # These two run outside the workers, which say so if one is missing.
        rpc, registry = releases.HOOK_POINTS["rpc"], releases.HOOK_POINTS["registry"]
        outside = ADAPTER.check([rpc, registry], settings)
        outside.wrap(rpc, steps.collective_rpc)
        outside.wrap(registry, serving.add_metrics)
        if METRICS in outside.on:
            metrics.name_folder()


def _init_device(settings: EngineSettings, original: Function, worker_wrapper: Any) -> None:
    config = worker_wrapper.vllm_config
    if not is_nvidia(config.device_config.device_type):
        ADAPTER.refuse_device(config.device_config.device_type, settings)
        original(worker_wrapper)
        return
    features = ADAPTER.install(settings).copy()
    rank.close_deleted_workers()  # before vLLM measures the free memory
    features.configure_registration(releases.pauses_nccl_buffers(config))
    original(worker_wrapper)
    features.check_backends()
    rank.states.append(state := rank.WorkerState(settings, worker_wrapper.worker, features))
    state.shutdown.exchange_pids(state.world)
    if CAPTURE not in features.on:  # else `load_model` logs it, when more is known
        features.log(logger)

"""Waits for a GPU worker to start, and then hooks what this release has."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import graphlife
from graphlife.adapters import Settings, Survey, survey
from graphlife_vllm import capture, dispatch, lifecycle, rank, releases

_logger = logging.getLogger("vllm.graphlife")  # which vLLM's handlers print

HOOKS = capture.HOOKS | lifecycle.HOOKS | dispatch.HOOKS


@functools.cache
def load() -> None:
    if (settings := Settings.from_environment()) is None:
        return
    engine = releases.describe(releases.installed())
    found = survey(engine, [releases.ENTRY], is_strict=settings.is_strict)
    if found.off:
        found.announce(_logger, {})
    else:
        releases.ENTRY.wrap(functools.partial(_start, settings))


def _start(settings: Settings, original: Callable[[Any], None], wrapper: Any) -> None:
    config = wrapper.vllm_config
    if config.device_config.device_type != "cuda" or not rank.has_nvidia_driver():
        _logger.warning("graphlife is off, since this worker has no NVIDIA GPU")
        return original(wrapper)
    found = hook(settings)
    rank.stop_the_dropped()  # before vLLM looks at the free memory
    policy = graphlife.nccl.configure_graph_registration(
        pausable_pool=releases.pauses_nccl_buffers(config)
    )
    original(wrapper)
    details = {releases.CAPTURE: f"NCCL graph registration {'on' if policy.enabled else 'off'}"}
    here = rank.start(settings, wrapper.worker, Survey(found.engine, [*found.on], {**found.off}))
    here.announce = lambda: here.features.announce(_logger, details | here.details)
    if releases.CAPTURE not in found.on:  # else once the model is loaded, when more is known
        here.announce()
    return None


@functools.cache
def hook(settings: Settings) -> Survey:
    """Once for a process, which may hold one engine after another."""
    release = releases.installed()
    unwanted = {releases.ALL_REDUCE: not settings.all_reduce, releases.DCP: not settings.dcp}
    seams = {n: s for n, s in releases.seams(release).items() if not unwanted.get(s.feature)}
    found = survey(releases.describe(release), seams.values(), is_strict=settings.is_strict)
    for feature in (releases.PROFILING, releases.ALL_REDUCE, releases.DCP):
        if feature in found.on and releases.CAPTURE in found.off:
            found.switch_off(feature, f"it needs {releases.CAPTURE}")
    for name, seam in seams.items():
        if seam.feature in found.on and name in HOOKS:
            seam.wrap(HOOKS[name])
    return found

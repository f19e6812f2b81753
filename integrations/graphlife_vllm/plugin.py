"""Waits for a GPU worker to start, and then hooks what this release has."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import graphlife
from graphlife.engine import Seam, Settings, Survey, is_nvidia, survey
from graphlife.engine.features import CAPTURE
from graphlife_vllm import capture, dispatch, lifecycle, rank, releases

HOOKS = capture.HOOKS | lifecycle.HOOKS | dispatch.HOOKS


@functools.cache
def load() -> None:
    if (settings := Settings.from_environment()) is None:
        return
    if (found := _survey([releases.ENTRY], settings)).off:
        found.announce(rank.logger)
    else:
        releases.ENTRY.wrap(functools.partial(_start, settings))


@functools.cache
def hook(settings: Settings) -> Survey:
    """Once for a process, which may hold one engine after another."""
    found = _survey(releases.SEAMS.values(), settings)
    found.hook(releases.SEAMS, HOOKS)
    return found


def _survey(seams: Iterable[Seam], settings: Settings) -> Survey:
    return survey("vLLM", releases.installed(), releases.TESTED, seams, settings)


def _start(settings: Settings, original: Callable[[Any], None], wrapper: Any) -> None:
    config = wrapper.vllm_config
    if not is_nvidia(config.device_config.device_type):
        found = _survey([], settings)
        found.refuse_device(config.device_config.device_type)
        found.announce(rank.logger)
        return original(wrapper)
    found = hook(settings).copy()
    rank.stop_the_dropped()  # before vLLM looks at the free memory
    policy = graphlife.nccl.configure_graph_registration(
        pausable_pool=releases.pauses_nccl_buffers(config)
    )
    found.note_registration(policy.enabled)
    original(wrapper)
    found.check_backends()
    here = rank.start(settings, wrapper.worker, found)
    here.engine.introduce(here.everyone)
    if CAPTURE not in found.on:  # else once the model is loaded, when more is known
        found.announce(rank.logger)
    return None

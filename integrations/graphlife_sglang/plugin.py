"""Sets NCCL's policy in the launcher; in a scheduler, hooks what this release has."""

import functools
from collections.abc import Iterable
from typing import Any

from graphlife import GraphlifeError
from graphlife.engine import Hook, Seam, Settings, Survey, is_nvidia, survey
from graphlife.engine.features import CAPTURE, SLEEP
from graphlife.engine.memory_saver import SAVER_REMEDY, saver_trouble
from graphlife.nccl import configure_graph_registration
from graphlife_sglang import capture, dispatch, lifecycle, rank, recapture, releases

HOOKS = capture.HOOKS | recapture.HOOKS | lifecycle.HOOKS | dispatch.HOOKS


@functools.cache
def load() -> None:
    try:
        if (settings := Settings.from_environment()) is None:
            return
        entries = _survey(releases.ENTRIES.values(), settings)
    except GraphlifeError as error:  # SGLang would log an exception, and boot without us
        raise SystemExit(f"graphlife: {error}") from error
    launch, start = functools.partial(_launch, entries), functools.partial(_start, settings)
    entries.hook(releases.ENTRIES, {"launch": launch, "start": start})
    if entries.off:
        entries.announce(rank.logger)


@functools.cache
def hook(settings: Settings) -> Survey:
    found = _survey(releases.SEAMS.values(), settings)
    found.hook(releases.SEAMS, HOOKS)
    return found


def _survey(seams: Iterable[Seam], settings: Settings) -> Survey:
    return survey("SGLang", releases.installed(), releases.TESTED, seams, settings)


def _launch(entries: Survey, original: Hook, server_args: Any) -> Any:
    """SGLang's own rule has run by now, and takes an earlier value for the user's."""
    result = original(server_args)
    known = len(entries.off)
    entries.confirm()
    if len(entries.off) > known:
        entries.announce(rank.logger)
    is_pausable = releases.has_pausable_pool(server_args)
    configure_graph_registration(pausable_pool=is_pausable)
    if is_pausable and (trouble := saver_trouble()):
        rank.logger.warning("graphlife: %s. %s", trouble, SAVER_REMEDY)
    return result


def _start(settings: Settings, original: Hook, scheduler: Any) -> Any:
    """The channels are opened before SGLang sizes its caches by the memory that is left."""
    option = functools.partial(releases.option, scheduler.server_args)
    if option("device") != "cpu" and not is_nvidia(option("device")):
        found = _survey([], settings)
        found.refuse_device(option("device"))
        found.announce(rank.logger)
        return original(scheduler)
    found = hook(settings)  # first, since the model runner binds some of those methods
    is_pausable = releases.has_pausable_pool(scheduler.server_args)
    policy = configure_graph_registration(pausable_pool=is_pausable)  # Ray's actors inherit nothing
    found.note_registration(policy.enabled)
    result = original(scheduler)
    found.confirm()
    found.check_backends()
    if option("elastic_ep_backend"):
        found.switch_off(CAPTURE, "elastic expert parallelism replaces its ranks")
    if option("enable_dp_attention_local_control_broadcast"):
        found.switch_off(SLEEP, "each data-parallel shard releases its memory in its own step")
    model_runner = scheduler.tp_worker.model_runner
    here = rank.start(settings, found, model_runner, is_pausable)
    dispatch.connect(here, option, model_runner.model_config)
    found.announce(rank.logger)
    return result

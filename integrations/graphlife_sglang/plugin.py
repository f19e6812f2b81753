"""Sets NCCL's policy in the launcher, and installs the table in `releases` in each scheduler."""

import functools
from typing import Any

from graphlife import GraphlifeError
from graphlife.engine.adapter import Adapter, is_nvidia
from graphlife.engine.features import CAPTURE, SLEEP, UPDATES, FeatureSet
from graphlife.engine.hook_points import Function
from graphlife.engine.memory_saver import SAVER_REMEDY, saver_defect
from graphlife.engine.settings import EngineSettings
from graphlife.nccl import configure_graph_registration
from graphlife_sglang import by_size, coverage, dispatch, rank, releases
from graphlife_sglang.rank import logger

ADAPTER = Adapter("SGLang", releases.installed, releases.TESTED, releases.HOOK_POINTS, logger)


@functools.cache
def load() -> None:
    try:
        if (settings := EngineSettings.from_environment()) is None:
            return
        entries = ADAPTER.check(releases.ENTRIES.values(), settings)
    except GraphlifeError as error:  # SGLang would log an exception, and boot without us
        raise SystemExit(f"graphlife: {error}") from error
    entries.wrap(releases.ENTRIES["launch"], functools.partial(_launch, entries))
    entries.wrap(releases.ENTRIES["start"], functools.partial(_start, settings))
    if entries.off:
        entries.log(logger)


def _launch(entries: FeatureSet, original: Function, server_args: Any) -> Any:
    """Set NCCL's policy after SGLang's own rule, which would take our value for the user's."""
    result = original(server_args)
    already_off = len(entries.off)
    entries.check_wrappers()
    if len(entries.off) > already_off:
        entries.log(logger)
    is_pausable = releases.has_pausable_pool(server_args)
    configure_graph_registration(pausable_pool=is_pausable)
    if is_pausable and (defect := saver_defect()):
        logger.warning("graphlife: %s. %s", defect, SAVER_REMEDY)
    return result


def _start(settings: EngineSettings, original: Function, scheduler: Any) -> Any:
    """Start the rank and open its channels, before SGLang sizes its caches by the free memory."""
    option = functools.partial(releases.option, scheduler.server_args)
    if option("device") != "cpu" and not is_nvidia(option("device")):
        ADAPTER.refuse_device(option("device"), settings)
        return original(scheduler)
    features = ADAPTER.install(settings)  # first, since the model runner binds some of the methods
    is_pausable = releases.has_pausable_pool(scheduler.server_args)
    features.configure_registration(is_pausable)  # again, since Ray's actors inherit nothing
    result = original(scheduler)
    features.check_wrappers()
    features.check_backends()
    if option("elastic_ep_backend"):
        features.switch_off(CAPTURE, "elastic expert parallelism replaces its ranks")
    if option("enable_dp_attention_local_control_broadcast"):
        features.switch_off(SLEEP, "each data-parallel shard releases its memory in its own step")
        features.switch_off(UPDATES, "each data-parallel shard updates its weights in its own step")
    model_runner = scheduler.tp_worker.model_runner
    rank.current = rank.SchedulerState(settings, features, model_runner, is_pausable, option)
    placement = getattr(scheduler, "ps", None) or rank.srt("runtime_context").get_parallel()
    rank.current.replica = getattr(placement, "dp_rank", None) or 0
    dispatch.enable(rank.current, option, model_runner.model_config)
    coverage.review_options(features, option, model_runner)
    by_size.enable(rank.current, model_runner)
    features.log(logger)
    return result

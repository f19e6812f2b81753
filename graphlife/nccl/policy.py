"""Turns NCCL's graph registration off where it would make a graph hang."""

import os

import attrs
import torch.distributed as dist

from graphlife import _torch_compat
from graphlife.core import events
from graphlife.core.errors import UsageError
from graphlife.nccl import groups, variables
from graphlife.nccl.variables import GRAPH_REGISTER, LOCAL_REGISTER, Setting

_PAUSABLE = "the graph pool is pausable, and a registration would describe pages that are gone"
_MULTI_RANK = "several ranks capture, and registration is known to hang some collectives"
_CALL_EARLIER = "Call configure_graph_registration() before the first process group is made"


@attrs.frozen
class Decision:
    """Whether NCCL registers the buffers of captured collectives in this process, and why."""

    enabled: bool
    reason: str


def configure_graph_registration(
    *, pausable_pool: bool, off_if_multi_rank: bool = False, world_size: int | None = None
) -> Decision:
    """Set ``NCCL_GRAPH_REGISTER=0`` where registration is a hazard, unless it is set already.

    Where torch's back end is ``nccl2``, which registers graph pools by itself, the same goes for
    ``NCCL_LOCAL_REGISTER``. Call this before any process group is made, or before the ranks are
    started: they inherit the variables.

    Args:
        pausable_pool: Whether a memory saver is on, and covers the graphs' pools.
        off_if_multi_rank: Also turn it off wherever several ranks capture.
        world_size: For that rule. By default torch's, else ``WORLD_SIZE``, else several.
    """
    for name, flag in (("pausable_pool", pausable_pool), ("off_if_multi_rank", off_if_multi_rank)):
        if not isinstance(flag, bool):
            raise UsageError(f"{name} of the NCCL policy is {flag!r}. Pass True or False.")
    if world_size is not None and (type(world_size) is not int or world_size < 1):
        raise UsageError(f"world_size of the NCCL policy is {world_size!r}. Pass 1 or more.")
    multi_rank = off_if_multi_rank and not _is_single_rank(world_size)
    decision, remedy = _apply(_PAUSABLE if pausable_pool else _MULTI_RANK if multi_rank else None)
    fields = attrs.asdict(decision)
    if remedy is None:
        events.info("nccl.configured", **fields)
    else:
        message = f"NCCL's graph registration is {Setting(decision.enabled)}: {decision.reason}."
        events.warning("nccl.configured", f"{message} {remedy}.", **fields)
    return decision


def preview(*, pausable_pool: bool) -> tuple[Decision, str | None]:
    """Return the decision and remedy that a new process would get. Change no variable here."""
    before = {name: os.environ.get(name) for name in (GRAPH_REGISTER, LOCAL_REGISTER)}
    try:
        return _apply(_PAUSABLE if pausable_pool else None)
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _apply(hazard: str | None) -> tuple[Decision, str | None]:
    """Turn registration off if there is a ``hazard``. Return the decision, and a remedy if any."""
    backends = groups.nccl_backends().values()
    is_connected = any(map(_torch_compat.may_be_connected, backends))
    if is_connected and not variables.effective(LOCAL_REGISTER).is_on:
        variables.mark_cached(GRAPH_REGISTER)  # NCCL then reads it as it connects
    if has_nccl2 := any(map(groups.is_nccl2, backends)):
        variables.mark_cached(LOCAL_REGISTER)
    decision, remedy = _turn_off(GRAPH_REGISTER, hazard, is_connected)
    if hazard and not decision.enabled and (has_nccl2 or _torch_compat.is_nccl2_the_default()):
        local, advice = _turn_off(LOCAL_REGISTER, hazard, is_connected)
        if local.enabled:
            return Decision(True, f"nccl2 registers graph pools, and {local.reason}"), advice
    return decision, remedy


def _turn_off(name: str, hazard: str | None, is_connected: bool) -> tuple[Decision, str | None]:
    """Set one variable to 0 if there is a hazard, and the user has not chosen a value."""
    chosen = variables.read(name)
    if hazard is not None and chosen.source is None:
        os.environ[name] = "0"  # even if it is too late here, processes started later inherit it

    if variables.effective(name).is_on and not variables.read(name).is_on:
        reason = f"it is too late to change it, since NCCL may have read {name} in this process"
        return Decision(True, reason), _CALL_EARLIER
    if chosen.source is not None:
        reason = f"it follows {chosen.source}"
        if hazard is not None and chosen.is_on:
            return Decision(True, f"{reason}, although {hazard}"), "Unset that, or make it 0"
        return Decision(chosen.is_on, reason), None
    if hazard is None:
        return Decision(True, "it is NCCL's default, and the graph pool is not pausable"), None
    if is_connected:
        late = "NCCL is running, so this is too late if any graph has captured a collective"
        return Decision(False, f"{hazard}; but {late}"), _CALL_EARLIER
    return Decision(False, hazard), None


def _is_single_rank(world_size: int | None) -> bool:
    if world_size is None and dist.is_initialized():
        world_size = dist.get_world_size()
    return os.environ.get("WORLD_SIZE") == "1" if world_size is None else world_size == 1

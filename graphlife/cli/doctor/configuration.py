"""Checks what the environment and the user's files ask of torch, NCCL and graphlife."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphlife.cli.doctor.check import Check, failed, ok, warning
from graphlife.core.errors import UsageError
from graphlife.core.events import STANDARD_ERROR
from graphlife.core.settings import default_mode
from graphlife.engine.memory_saver import SAVER_REMEDY, saver_defect
from graphlife.engine.settings import EngineSettings
from graphlife.nccl import policy

_ALLOCATOR = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
_NO_CACHE = "PYTORCH_NO_CUDA_MEMORY_CACHING"


def allocator() -> Iterator[Check]:
    chosen = {name: value for name in _ALLOCATOR if (value := os.environ.get(name))}
    if not chosen:
        yield ok("torch's defaults")
    for name, value in chosen.items():
        if re.search(r"backend\s*:\s*cudaMallocAsync", value):
            remedy = "Use the native backend, or the audit sees no memory that lacks a tensor."
            yield warning(f"{name}={value}", remedy)
        elif re.search(r"expandable_segments\s*:\s*True", value):
            yield ok(f"{name}={value} (but torch_memory_saver refuses expandable segments)")
        else:
            yield ok(f"{name}={value}")
    if os.environ.get(_NO_CACHE) == "1":
        yield failed(f"{_NO_CACHE}=1", "Unset it: a capture can allocate only from torch's cache.")
    if defect := saver_defect():
        yield warning(defect, SAVER_REMEDY)


def registration() -> Iterator[Check]:
    for is_pausable in (False, True):
        decision, remedy = policy.preview(pausable_pool=is_pausable)
        case = f"with{'' if is_pausable else 'out'} a pausable graph pool"
        text = f"{'on' if decision.enabled else 'off'} {case}: {decision.reason}"
        yield warning(text, f"{remedy}.") if remedy else ok(text)


def settings() -> Iterator[Check]:
    try:
        is_on, audit = EngineSettings.from_environment() is not None, default_mode()
    except UsageError as error:
        yield failed(error.args[0])
    else:
        hint = "" if is_on else " (GRAPHLIFE=1 turns them on)"
        yield ok(f"the engine adapters are {'on' if is_on else 'off'}{hint}; the audit is {audit}")
    if not (folder := os.environ.get("GRAPHLIFE_LOG_DIR")):
        yield ok("events are not logged (GRAPHLIFE_LOG_DIR names a folder for graphlife report)")
    elif folder == STANDARD_ERROR:
        yield ok("events go to standard error")
    else:
        yield _log_folder(Path(folder).absolute())


def _log_folder(folder: Path) -> Check:
    try:
        existing = next(place for place in (folder, *folder.parents) if place.exists())
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        remedy = "Set GRAPHLIFE_LOG_DIR to a writable folder, or events are lost."
        return warning(f"cannot write to {folder}: {error.strerror}", remedy)
    return ok(f"events go to {folder}")

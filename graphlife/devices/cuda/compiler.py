"""Compiles CUDA C++ with NVRTC for one GPU architecture, and keeps the result on disk."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import platformdirs
from cuda.bindings import nvrtc

from graphlife.core import events
from graphlife.core.errors import GraphlifeError, summarize
from graphlife.core.files import replace_file

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_LOCK_TIMEOUT = 60.0  # seconds for another process that compiles the same


def compile_cubin(
    name: str, files: Mapping[str, str], architecture: str, options: Sequence[str]
) -> bytes:
    """Compile ``files[f"{name}.cu"]``, which may include the others.

    It needs no GPU. A missing, damaged or unwritable cache only costs time.
    """
    flags = [f"--gpu-architecture={architecture}", "--std=c++17", "-default-device", *options]
    identity = repr((sorted(files.items()), flags, _call(nvrtc.nvrtcVersion))).encode()
    folder = platformdirs.user_cache_path("graphlife") / "kernels"
    path = folder / f"{name}-{architecture}-{hashlib.sha256(identity).hexdigest()[:32]}.v1"
    if (cubin := _read(path)) is not None:
        return cubin
    with contextlib.ExitStack() as stack:
        try:  # one rank compiles, and all go on together
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(path.with_suffix(".lock"), _LOCK_TIMEOUT))
        except (OSError, NotImplementedError) as error:
            events.info("kernel.unlocked", name=name, error=summarize(error))
        if (cubin := _read(path)) is None:
            cubin = _compile(f"{name}.cu", files, flags)
            events.info("kernel.compiled", name=name, architecture=architecture)
            _write(path, cubin)
    return cubin


def version() -> str:
    return ".".join(map(str, _call(nvrtc.nvrtcVersion)))


def _call(function: Callable[..., tuple[Any, ...]], *args: object) -> list[Any]:
    status, *results = function(*args)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise GraphlifeError(f"{function.__name__} failed with {status.name}")
    return results


def _compile(name: str, files: Mapping[str, str], flags: list[str]) -> bytes:
    headers = [text.encode() for text in files.values()], [file.encode() for file in files]
    source = files[name].encode()
    (program,) = _call(nvrtc.nvrtcCreateProgram, source, name.encode(), len(files), *headers)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [f.encode() for f in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
            details = log.rstrip(b"\0").decode(errors="replace")
            raise GraphlifeError(f"NVRTC cannot compile {name} with {' '.join(flags)}: {details}")
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        _call(nvrtc.nvrtcDestroyProgram, program)


def _fetch(program: object, size_of: Callable[..., Any], fill: Callable[..., Any]) -> bytes:
    buffer = bytearray(*_call(size_of, program))
    _call(fill, program, buffer)
    return bytes(buffer)


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, cubin = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == checksum else None


def _write(path: Path, cubin: bytes) -> None:
    try:
        replace_file(path, hashlib.sha256(cubin).digest() + cubin)
    except OSError as error:
        message = f"kernels are not cached ({error}). Point XDG_CACHE_HOME at a writable folder."
        events.warning("kernel.uncached", message)

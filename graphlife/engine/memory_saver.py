"""Detects a release of torch_memory_saver that cannot free a closed graph's memory."""

from packaging.version import Version

from graphlife.core.versions import release_of

_FIRST_FIXED = Version("0.0.10b1")
"""Outside a region, the hook in 0.0.9.post1 passes its own blocks on to CUDA's ``cudaFree``."""

SAVER_REMEDY = 'Run: pip install "torch_memory_saver>=0.0.10"'


def saver_defect() -> str | None:
    release = release_of("torch_memory_saver")
    if release is None or Version(release) >= _FIRST_FIXED:
        return None
    return (
        f"torch_memory_saver {release} cannot free a pausable graph pool, so closing or "
        "recapturing its graphs fails with 'CUDA error: invalid argument'"
    )

"""Whether the installed torch_memory_saver lets a closed graph's memory be freed."""

from packaging.version import Version

from graphlife.core.versions import release_of

_OLDEST = "0.0.10"
"""Outside a region, the hook in 0.0.9.post1 passes its own blocks on to CUDA's ``cudaFree``."""

SAVER_REMEDY = f'Run: pip install "torch_memory_saver>={_OLDEST}"'


def saver_trouble() -> str | None:
    release = release_of("torch_memory_saver")
    if release is None or Version(release) >= Version(_OLDEST):
        return None
    return (
        f"torch_memory_saver {release} cannot free a pausable graph pool, so closing or "
        "recapturing its graphs fails with 'CUDA error: invalid argument'"
    )

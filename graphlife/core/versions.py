"""Which release of a package is installed."""

from importlib import metadata


def release_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

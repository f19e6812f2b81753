"""Writing a file that other processes may be reading."""

import tempfile
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Write by rename, so a reader sees the old content or the new, and a failure keeps the old."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(content)
        draft.replace(path)

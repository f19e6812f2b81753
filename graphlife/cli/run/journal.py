"""The folder in which watched processes note graphs and faults at once, as they may be killed."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "GRAPHLIFE_RUN_JOURNAL"
FOLDER = Path(os.environ.get(VARIABLE, ""))
STRICT = "strict"
"""A file of this name asks for a strict audit. Each other one is a process's, named by its pid."""

_GRAPH = "graph"


class Notes(NamedTuple):
    graphs: int
    fault: str


def note_start() -> None:
    _append("")


def note_graph() -> None:
    _append(f"{_GRAPH}\n")


def note_fault(text: str) -> None:
    _append(f"{' '.join(text.splitlines())}\n")


def read(folder: Path) -> dict[int, Notes]:
    """Return each process's count of graphs, and its first fault."""
    found = {}
    for file in folder.glob("[0-9]*"):
        lines = file.read_text("utf-8", errors="replace").splitlines()
        fault = next((line for line in lines if line != _GRAPH), "")
        found[int(file.name)] = Notes(lines.count(_GRAPH), fault)
    return dict(sorted(found.items()))


def _append(text: str) -> None:
    if not FOLDER.name:  # the program has filtered this process's environment
        return
    # The folder is gone if this process has outlived the command, and nobody is left to read it.
    with contextlib.suppress(FileNotFoundError), (FOLDER / str(os.getpid())).open("ab") as file:
        file.write(text.encode(errors="backslashreplace"))

"""Real inference engines on a tiny model, for the adapters' tests and benchmarks."""

import os
from pathlib import Path


def importable():
    """The variable under which another process finds this package."""
    folders = str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}

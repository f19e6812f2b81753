"""Helpers, test programs and the engine harness. The benchmarks use some of them too."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]


def importable():
    """Return the environment variable that lets another process import ``tests.support``."""
    folders = str(ROOT), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}

"""Python imports this as each process of ``graphlife run`` starts, since it is on PYTHONPATH.

The watch starts with the program's own import of torch, so that the variables which the program
sets before that still count, and a process that needs no torch loads none.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

_has_started = False


def _start(module: object) -> None:
    global _has_started
    if not _has_started:
        _has_started = True
        importlib.import_module("graphlife.cli.run.watched").start()


def _install() -> None:
    if importlib.util.find_spec("graphlife") and importlib.util.find_spec("wrapt"):
        import wrapt

        # If graphlife's own modules import torch first, they are only half loaded by then.
        for name in ("torch", "graphlife"):
            wrapt.register_post_import_hook(_start, name)
    elif importlib.util.find_spec("torch"):
        warning = f"graphlife: {sys.executable} is not watched. Install graphlife for it too."
        print(warning, file=sys.stderr)


def _run_the_hidden_one() -> None:
    """Import the ``sitecustomize`` that this one hides, if there is one."""
    sys.path[:] = [each for each in sys.path if Path(each) != Path(__file__).parent]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


try:
    _run_the_hidden_one()
finally:
    _install()

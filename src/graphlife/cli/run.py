"""``graphlife run``: an unmodified script, under `graphlife.watch`."""

import sys
import types
from collections.abc import Callable
from pathlib import Path

from graphlife.audit.watch import watch
from graphlife.core.errors import UsageError


def prepare(command: list[str], *, strict: bool) -> Callable[[], None]:
    """Returns what runs the script, whose exception or exit is then its own.

    ``runpy`` would take ``__main__`` away again while threads and exit handlers still need it.
    """
    path = Path(command[0]).absolute()
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {command[0]!r} ({error}). Pass a Python script.") from None
    watch(strict=strict)

    def run() -> None:
        sys.argv = command
        if not sys.flags.safe_path:
            sys.path[0] = str(path.resolve().parent)
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = str(path)
        exec(compile(source, path, "exec"), vars(main))

    return run

"""Warns of what the program has dropped without closing it."""

import threading
import warnings

_warned_of: set[str] = set()


def warn_once(kind: str, message: str) -> None:
    """Warn of the first dropped object of each ``kind``. It is safe in a finaliser.

    Python hides a ``ResourceWarning`` by default. Finalisers also run as the process exits, when
    all is about to be released anyway.
    """
    if kind not in _warned_of and threading.main_thread().is_alive():
        _warned_of.add(kind)
        more = f"This warning is not repeated for another {kind}; live_resources() lists them all."
        warnings.warn(f"{message} {more}", RuntimeWarning, stacklevel=1)

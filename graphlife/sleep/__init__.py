"""Things that graphs point at, each with one owner and an ordered release. Private."""

import atexit
import os

from graphlife import _shutdown
from graphlife.core import capture, scope
from graphlife.nccl import groups, registrations, teardown


def register() -> None:
    capture.followers.append(groups.follow)
    scope.while_open.append(registrations.watching)
    groups.observers.append(lambda use: _shutdown.release_before_destroy(use.entry, use.groups))
    groups.observers.append(registrations.note)
    atexit.register(_shutdown.at_exit, os.getpid())

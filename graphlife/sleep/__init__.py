"""Things that graphs point at, each with one owner and an ordered release. Private."""

import atexit
import os

from graphlife.core import capture, owner
from graphlife.resources import disbanding, groups, registrations, teardown


def register() -> None:
    capture.followers.append(groups.follow)
    owner.while_open.append(registrations.watching)
    groups.observers.append(lambda use: disbanding.put_first(use.entry, use.groups))
    groups.observers.append(registrations.note)
    atexit.register(teardown.at_exit, os.getpid())

"""Which memory a graph points at, and whether it is still there."""

from graphlife.audit.hook import Auditor
from graphlife.core import capture, hooks
from graphlife.sleep import hook


def register() -> None:
    hooks.auditor = Auditor()
    capture.followers.append(hook.follow)

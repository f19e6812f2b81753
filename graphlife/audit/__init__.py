"""Which memory a graph points at, and whether it is still there."""

from graphlife.audit import saver
from graphlife.audit.auditor import Auditor
from graphlife.core import auditing, capture


def register() -> None:
    auditing.auditor = Auditor()
    capture.followers.append(saver.follow)

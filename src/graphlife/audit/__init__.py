"""Which memory a graph points at, and whether it is still there."""

from graphlife.audit.auditor import Auditor
from graphlife.core import auditing


def register() -> None:
    auditing.auditor = Auditor()

"""The named steps at which ``graphlife.testing.inject`` can inject a fault."""

from collections.abc import Callable

STEPS = (
    "open",
    "capture.begin",
    "capture.end",
    "channel.export",
    "channel.import",
    "vote",
    "ballot.count",
    "ballot.tally",
    "ballot.read",
    "size.begin",
    "size.recover",
    "suspend",
    "resume",
    "resume.register",
    "release.wait",
    "release.graphs",
    "release.registrations",
    "release.imports",
    "release.agree",
    "release.exports",
    "release.local",
    "shutdown.store",
    "shutdown.groups",
)

hooks: list[Callable[[str], None]] = []


def reach(step: str) -> None:
    for hook in tuple(hooks):
        hook(step)

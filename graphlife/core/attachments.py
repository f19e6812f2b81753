"""Lets the layers above the core keep their own data on a graph's record or on a scope."""

from typing import Any, TypeVar

_T = TypeVar("_T")


class Attachments(dict[type, Any]):
    """At most one object of each class, under that class."""

    def find(self, kind: type[_T]) -> _T | None:
        return self.get(kind)

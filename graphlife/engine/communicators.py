"""Finds the communicators that an engine has made for itself, such as PyNccl."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from graphlife.core.deadline import in_background

_FIELD_SUFFIXES = ("_comm", "all2all_manager")


@attrs.frozen
class EngineCommunicators:
    """vLLM and SGLang both keep them in the fields of one holder object for each group.

    Attributes:
        holders: Returns each group's name and its holder, or None for a group that has none.
        abort: Aborts one PyNccl communicator.
        others: Returns the communicators that belong to no group, each with a name.
    """

    holders: Callable[[], Iterable[tuple[str, Any]]]
    abort: Callable[[Any], object]
    others: Callable[[], Iterable[tuple[str, object]]] = list

    def active(self) -> Iterator[tuple[str, object]]:
        for group, holder in self.holders():
            fields = getattr(holder, "__dict__", {})
            for comm in (v for field, v in fields.items() if field.endswith(_FIELD_SUFFIXES)):
                # `available` counts first, because SGLang's PyNccl is `disabled` between captures.
                if getattr(comm, "available", not getattr(comm, "disabled", comm is None)):
                    yield f"{group}/{type(comm).__name__}", comm
        yield from self.others()

    def start_aborts(self) -> None:
        """Abort all PyNccl communicators at once, each on a thread."""
        for _, holder in self.holders():
            if getattr(nccl := getattr(holder, "pynccl_comm", None), "available", False):
                holder.pynccl_comm = None  # else the engine would use it, or abort it again
                in_background(functools.partial(self.abort, nccl))

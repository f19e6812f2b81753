"""The communicators that an engine has made for itself."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

_FIELDS = ("_comm", "all2all_manager")


@attrs.frozen
class Natives:
    """vLLM and SGLang both keep them in fields of one object for each group.

    Attributes:
        holders: Gives those objects, each with the name of its group.
        abort: Aborts one of the engine's own NCCL communicators.
        others: Gives those that it keeps elsewhere, each with a name.
    """

    holders: Callable[[], Iterable[tuple[str, Any]]]
    abort: Callable[[Any], object]
    others: Callable[[], Iterable[tuple[str, object]]] = list

    def usable(self) -> Iterator[tuple[str, object]]:
        """One that is ``available`` may be ``disabled`` only outside captures."""
        for group, holder in self.holders():
            for native in (v for field, v in vars(holder).items() if field.endswith(_FIELDS)):
                if getattr(native, "available", not getattr(native, "disabled", native is None)):
                    yield f"{group}/{type(native).__name__}", native
        yield from self.others()

    def take_aborts(self) -> list[Callable[[], object]]:
        """Each is taken from the engine, which would otherwise use it, or abort it again."""
        aborts: list[Callable[[], object]] = []
        for _, holder in self.holders():
            if getattr(nccl := getattr(holder, "pynccl_comm", None), "available", False):
                holder.pynccl_comm = None
                aborts.append(functools.partial(self.abort, nccl))
        return aborts

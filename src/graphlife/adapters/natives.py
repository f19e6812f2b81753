"""The communicators that an engine has made for itself."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs


@attrs.frozen
class Natives:
    """vLLM and SGLang both keep them in the fields ``*_comm`` of one object for each group.

    Attributes:
        holders: Gives those objects, each with the name of its group.
        abort: Aborts one of the engine's own NCCL communicators.
    """

    holders: Callable[[], Iterable[tuple[str, Any]]]
    abort: Callable[[Any], object]

    def usable(self) -> Iterator[tuple[str, object]]:
        """One that is ``available`` may be ``disabled`` only outside captures."""
        for group, holder in self.holders():
            for native in (v for field, v in vars(holder).items() if field.endswith("_comm")):
                if getattr(native, "available", not getattr(native, "disabled", native is None)):
                    yield f"{group}/{type(native).__name__}", native

    def take_aborts(self) -> list[Callable[[], object]]:
        """Each is taken from the engine, which would otherwise use it, or abort it again."""
        aborts: list[Callable[[], object]] = []
        for _, holder in self.holders():
            if getattr(nccl := getattr(holder, "pynccl_comm", None), "available", False):
                holder.pynccl_comm = None
                aborts.append(functools.partial(self.abort, nccl))
        return aborts

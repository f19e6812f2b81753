"""Describes a captured ``torch.distributed`` call by what all ranks of its group must share.

Sends and receives are left out: the other half may be in another graph, or not in one at all.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from graphlife import _torch_compat
from graphlife.core.consensus.manifest import Item
from graphlife.core.graph import GraphRecord
from graphlife.core.scope import Scope
from graphlife.core.storages import describe, dtype_name

_MOST_RANKS_FOR_PAIRS = 8
"""Each pair of ranks that compares its parts of an all-to-all adds a digest to every vote."""


@attrs.frozen
class Call:
    """One collective. What its source does not tell is None.

    Attributes:
        outputs: Empty if it works in place.
        splits: Of an all-to-all of single tensors: the rows that it receives, and that it sends.
    """

    operation: str
    outputs: list[Tensor]
    inputs: list[Tensor]
    reduce_op: Any = None
    root: int | None = None
    splits: tuple[Sequence[int], Sequence[int]] | None = None


def from_method(operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
    """Read the arguments of a ``ProcessGroup`` method, in any of its overloads."""
    values = [*args, *kwargs.values()]
    count = 0 if operation == "barrier" else 1 if operation in _IN_PLACE else 2
    if len(args) < count:  # the order of keywords does not tell inputs from outputs
        named = sorted(kwargs, key=lambda name: ("output" not in name, not _tensors(kwargs[name])))
        values = [*args, *(kwargs[name] for name in named)]
    *outputs, inputs = [_tensors(value) for value in values[:count]] or [[]]
    reduce_op: Any
    reduce_op, root, rest = dist.ReduceOp.SUM, 0, values[count:]
    for value in rest:
        if isinstance(value, int):
            root = value
        elif isinstance(value, dist.ReduceOp | dist.ReduceOp.RedOpType):
            reduce_op = value
        else:
            reduce_op, root = (
                getattr(value, "reduceOp", reduce_op),
                getattr(value, "rootRank", root),
            )
    lists = [value for value in rest if isinstance(value, Sequence)]
    splits = (lists[0], lists[1]) if len(lists) == 2 and len(args) >= 3 else None
    return Call(operation, outputs[0] if outputs else [], inputs, reduce_op, root, splits)


def from_operator(operation: str, arguments: dict[str, Any]) -> Call:
    """Read the arguments of a ``c10d`` operator, by their names."""
    first, second, *_ = map(_tensors, arguments.values())
    outputs, inputs = ([], first) if operation in _IN_PLACE else (first, second)
    reduce_op, splits = arguments.get("reduce_op"), None
    if "input_split_sizes" in arguments:
        splits = arguments["output_split_sizes"], arguments["input_split_sizes"]
    reduce_op = None if reduce_op is None else _torch_compat.unbox_reduce_op(reduce_op)
    return Call(operation, outputs, inputs, reduce_op, arguments.get("root_rank"), splits)


def from_hook(operation: str, arguments: Any) -> Call:
    """Read what a group's pre-hook is given, which lacks the reduction and the splits."""
    return Call(operation, arguments.output_tensors, arguments.input_tensors, root=arguments.root)


_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


def note(scope: Scope, record: GraphRecord, group: ProcessGroup, call: Call) -> None:
    """Have the commit compare ``call`` among the ranks that are in both the group and the scope."""
    members = scope.store_group.ranks_of(group)
    if len(ranks := tuple(rank for rank in scope.ranks if rank in members)) < 2:
        return
    text = f"torch.distributed.{call.operation}"
    if call.operation in _REDUCING and call.reduce_op is not None:
        text += f" ({getattr(call.reduce_op, 'op', call.reduce_op).name.lower()})"
    if call.operation == "all_to_all":
        text += f" of {', '.join(sorted({dtype_name(each.dtype) for each in call.inputs}))}"
    elif call.operation != "barrier":
        text += f" of {', '.join(describe(each.dtype, each.shape) for each in _alike(call))}"
    if call.operation in _ROOTED and call.root is not None and 0 <= call.root < len(members):
        text += f" with root {members[call.root]}"
    items = [Item(f"{text} on group {group.group_name!r}", ranks)]
    if call.operation == "all_to_all" and len(members) <= _MOST_RANKS_FOR_PAIRS:
        pairs = _parts(call, members, scope.store_group.rank)
        items += (item for item in pairs if set(item.ranks) <= set(ranks))
    record.torch_calls += ((len(record.collectives), item) for item in items)


def _alike(call: Call) -> list[Tensor]:
    """Return the tensors that have the same shapes on all ranks, even if the parts are uneven."""
    is_from_list = call.operation == "all_gather" and len(call.outputs) != len(call.inputs)
    return call.outputs if is_from_list or call.operation == "scatter" else call.inputs


def _parts(call: Call, members: Sequence[int], me: int) -> Iterator[Item]:
    """Yield what this rank and each peer send each other, which is all that the two share."""
    if call.splits is None:
        received, sent = ([each.numel() for each in side] for side in (call.outputs, call.inputs))
    else:
        sides = zip(call.outputs + call.inputs, call.splits, strict=False)
        received, sent = (_sizes(tensor, splits, len(members)) for tensor, splits in sides)
    if len(received) == len(sent) == len(members):  # else torch raises, or has not told the splits
        for peer, *sizes in zip(members, sent, received, strict=True):
            (low, high), (up, down) = sorted((me, peer)), sizes if me < peer else sizes[::-1]
            if peer != me:
                parts = f"{up} elements from rank {low} to rank {high} and {down} back"
                yield Item(f"torch.distributed.all_to_all with {parts}", (low, high))


def _sizes(tensor: Tensor, splits: Sequence[int], count: int) -> list[int]:
    row = tensor.shape[1:].numel()
    return [int(rows) * row for rows in splits] or [tensor.numel() // count] * count


def _tensors(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if isinstance(value, Tensor) else []

"""Has vLLM's compiler call our fused kernel for an all-reduce, a residual and an RMS norm.

This imports vLLM's compiler, so only a worker that uses our all-reduce imports it.
"""

import operator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from vllm.compilation.passes.inductor_pass import InductorPass

from graphlife_vllm.rank import parallel_state, states

_aten, _ir = torch.ops.aten, torch.ops.vllm_ir
_VIEWS = _aten.view.default, _aten.reshape.default


@torch.library.custom_op("graphlife::vllm_all_reduce_add_rms_norm", mutates_args=())
def _fused(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str
) -> tuple[Tensor, Tensor]:
    group, x = parallel_state()._groups[group_name](), x.reshape(residual.shape)
    operands = group.device_communicator, x, residual, weight, eps
    if states and (results := states[-1].dispatch.all_reduce_add_rms_norm(*operands)):
        return results
    total = group.all_reduce(x) + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, eps), total


@_fused.register_fake
def _(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str
) -> tuple[Tensor, Tensor]:
    return x.new_empty(residual.shape), x.new_empty(residual.shape)


_FUSED = torch.ops.graphlife.vllm_all_reduce_add_rms_norm.default


class FusionPass(InductorPass):  # type: ignore[misc]
    """Runs on the code that vLLM compiles for up to ``tokens`` tokens."""

    def __init__(self, group_name: str, tokens: int) -> None:
        self._group_name, self._tokens = group_name, tokens

    def uuid(self) -> Any:
        """vLLM's caches of compiled code have this in their keys."""
        return self.hash_source(Path(__file__).read_text(), repr(vars(self)))

    def is_applicable_for_range(self, compile_range: Any) -> bool:
        return bool(compile_range.end <= self._tokens)

    def __call__(self, graph: fx.Graph) -> None:
        for norm in list(graph.nodes):
            if norm.target is _ir.fused_add_rms_norm.default:
                self._fuse(norm, norm, *norm.args[2:], **norm.kwargs)
            elif norm.target is _ir.rms_norm.default and _is_plain_add(add := norm.args[0]):
                self._fuse(add, norm, *norm.args[1:], **norm.kwargs)

    def _fuse(
        self, add: Any, norm: fx.Node, weight: Any, epsilon: float, variance_size: object = None
    ) -> None:
        """``add`` is the node whose first two arguments are added. It may be ``norm`` itself."""
        if weight is None or weight.op != "placeholder" or variance_size is not None:
            return
        for summed, residual in (add.args[:2], add.args[1::-1]):
            if (chain := self._all_reduce_behind(summed)) and _fit(summed, residual, weight):
                break
        else:
            return
        graph, like = norm.graph, summed.meta["val"]
        with graph.inserting_before(add):
            arguments = chain[-1].args[0], residual, weight, epsilon, self._group_name
            fused = graph.call_function(_FUSED, arguments)
            fused.meta["val"] = like.new_empty(like.shape), like.new_empty(like.shape)
            if add is norm:
                norm.replace_all_uses_with(fused)
            else:
                for index, node in enumerate((norm, add)):
                    result = graph.call_function(operator.getitem, (fused, index))
                    result.meta["val"] = fused.meta["val"][index]
                    node.replace_all_uses_with(result)
        for node in dict.fromkeys((norm, add, *chain)):
            graph.erase_node(node)

    def _all_reduce_behind(self, node: Any) -> list[fx.Node]:
        """Return the views back to our group's all-reduce, and that, if nothing else uses them."""
        chain = []
        while isinstance(node, fx.Node) and len(node.users) == 1:
            chain.append(node)
            if node.target is torch.ops.vllm.all_reduce.default:
                return chain if self._group_name in (*node.args[1:], *node.kwargs.values()) else []
            node = node.args[0] if node.target in _VIEWS else None
        return []


def _is_plain_add(node: Any) -> bool:
    return node.target is _aten.add.Tensor and not node.kwargs


def _fit(summed: fx.Node, residual: object, weight: fx.Node) -> bool:
    """Return whether no operand is broadcast or cast."""
    if not isinstance(residual, fx.Node) or residual is summed:
        return False
    x, other, row = (node.meta["val"] for node in (summed, residual, weight))
    if not isinstance(other, Tensor) or not x.dtype == other.dtype == row.dtype:
        return False
    return statically_known_true(sym_eq((x.shape, x.shape[-1:]), (other.shape, row.shape)))

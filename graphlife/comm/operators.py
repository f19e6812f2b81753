"""The collectives as torch operators, which ``torch.compile`` keeps in its graph.

Each declares that it mutates ``token``, an empty tensor that all communicators of a device share.
So the compiler neither drops nor reorders calls, which it might do differently on each rank.
"""

import functools
import weakref

import torch
from torch import Tensor

from graphlife.core.errors import UsageError

communicators: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
"""By name. An operator ``op`` finds its communicator here, and calls its method ``_op``."""

_library = torch.library.Library("graphlife", "DEF")


@functools.cache
def order_token(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def _define(name: str, arguments: str, results: str, fake: object) -> None:
    def run(token: Tensor, communicator: str, *operands: object) -> object:
        if (found := communicators.get(communicator)) is None:
            raise UsageError(
                f"compiled code calls {communicator!r}, which no longer exists. Keep the "
                "communicator for as long as that code, or compile it again."
            )
        return getattr(found, f"_{name}")(*operands)

    _library.define(f"{name}(Tensor(a!) token, str communicator, {arguments}) -> {results}")
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"graphlife::{name}", fake, lib=_library)  # type: ignore[arg-type]


def new_sum(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def new_gathered(q: Tensor, world: int) -> Tensor:
    return q.new_empty(q.shape[0], q.shape[1] * world, q.shape[2])


def new_merged(
    out: Tensor, world: int, return_lse: bool, head_major: bool
) -> tuple[Tensor, Tensor]:
    tokens, heads, dim = out.shape[0], out.shape[1] // world, out.shape[2]
    strides = (dim, tokens * dim, 1) if head_major else (heads * dim, dim, 1)
    lse = out.new_empty(tokens if return_lse else 0, heads, dtype=torch.float32)
    return out.new_empty_strided((tokens, heads, dim), strides), lse


_define("all_reduce", "Tensor x", "Tensor", lambda token, name, x: new_sum(x))
_define(
    "all_reduce_add_rms_norm",
    "Tensor x, Tensor residual, Tensor weight, float eps",
    "(Tensor, Tensor)",
    lambda token, name, x, *rest: (new_sum(x), new_sum(x)),
)
_define(
    "all_gather_heads",
    "Tensor q, int world",
    "Tensor",
    lambda token, name, q, world: new_gathered(q, world),
)
_define(
    "lse_reduce",
    "Tensor out, Tensor lse, str base, int world, bool return_lse, bool head_major",
    "(Tensor, Tensor)",
    lambda token, name, out, lse, base, *form: new_merged(out, *form),
)

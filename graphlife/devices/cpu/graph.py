"""A graph on the CPU: a list of operators that keeps CUDA's rules.

Operators run while they are recorded, which gives every later one real shapes. At the end their
effects are undone and their results are made NaN, because a CUDA capture computes nothing.
They draw from a generator of their own, so the default one is neither advanced nor rewound.
"""

import contextlib
import datetime
import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.overrides import TorchFunctionMode

from graphlife import _torch_compat
from graphlife._torch_compat import DispatchMode, OpOverload, schema_of, tree_leaves, tree_map_only
from graphlife.core.device import Launch
from graphlife.core.errors import ChannelBroken, summarize
from graphlife.core.patches import Patches
from graphlife.core.storages import StorageRef
from graphlife.devices.cpu.addresses import Addresses, Use

_FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_dtensor")

_thread = threading.local()
_Aliases = weakref.WeakValueDictionary[int, torch.Tensor]
_aliases = _Aliases()
_aliases_of = weakref.WeakKeyDictionary[torch.UntypedStorage, _Aliases]()
_pool_of: weakref.WeakKeyDictionary[torch.UntypedStorage, object] = weakref.WeakKeyDictionary()


def capturing_cpu_graph() -> "CpuGraph | None":
    return getattr(_thread, "backend", None)


# Libraries such as transformers ask this before they read values.
_says_capturing = Patches(
    {(torch.cuda, "is_current_stream_capturing"): lambda ask: bool(capturing_cpu_graph()) or ask()}
)


def enqueue(name: str, job: Callable[..., None], *tensors: torch.Tensor) -> None:
    """Run ``job(*tensors)`` now; or during a capture, at this point of each replay."""
    if (backend := capturing_cpu_graph()) is None:
        job(*tensors)
    else:
        backend.note_inputs(name, tensors)
        aliases = _aliased(tensors)
        backend.add_step(name, functools.partial(job, *aliases), aliases)


def is_alias(tensor: object) -> bool:
    """Return whether this is one of the tensors through which graphs replay."""
    return id(tensor) in _aliases


def count_aliases(storage: torch.UntypedStorage) -> int:
    """Return how many such tensors a storage has."""
    return len(_aliases_of.get(storage, ()))


class CpuGraph:
    """A `graphlife.core.device.GraphBackend`.

    Attributes:
        inputs: Each storage from outside its pool, as it was when the first operator used it.
        outputs: The storages that its operators made.
        groups: The process groups of its collectives.
        on_collective: Gets the name, the group and the arguments of each ``c10d`` operator.
    """

    is_external = False

    def __init__(self, name: str, timeout: float, pool: object) -> None:
        self.nbytes = self.driver_nbytes = 0
        self.inputs: dict[tuple[int, int], tuple[StorageRef, str]] = {}
        self.outputs: list[StorageRef] = []
        self.groups: list[ProcessGroup] = []
        self.pool = object() if pool is None else pool
        self.steps: list[Callable[[], object]] = []
        self.on_collective: Callable[[str, ProcessGroup, dict[str, Any]], None] | None = None
        self._operators: list[Any] = []  # each step's name, and then its arguments
        self._name = name
        self._timeout = datetime.timedelta(seconds=timeout)
        self._capturing: contextlib.ExitStack | None = None
        self._undo: list[tuple[Use, torch.Tensor | None]] = []
        self._uses: dict[int, Use] = {}
        self._addresses = Addresses(name, [])
        self._invalidated: RuntimeError | None = None

    def begin(self) -> None:
        self._capturing = contextlib.ExitStack()
        self._capturing.enter_context(_says_capturing.applied())
        self._capturing.enter_context(_HostReads(self))
        self._capturing.enter_context(_Operators(self))
        self._capturing.callback(setattr, _thread, "backend", None)
        _thread.backend = self

    def end(self) -> Callable[[], None]:
        self._stop()
        if self._invalidated is not None:
            raise RuntimeError("the capture was invalidated earlier") from self._invalidated
        made = {id(output.reference()) for output in self.outputs}
        for key in made & self._uses.keys():  # a graph's pool keeps what it outgrows
            if (now := Use.of(*self._uses[key][:2])).nbytes > self._uses[key].nbytes:
                self._uses[key] = now
        self._addresses = Addresses(self._name, list(self._uses.values()))
        self._uses.clear()
        return self._replay

    def nccl_arguments(self) -> set[int]:
        return set()

    def launches(self) -> list[Launch]:
        steps = zip(self._operators[::2], map(tree_leaves, self._operators[1::2]), strict=True)
        return [
            Launch(name, tuple(str(each) for each in leaves if isinstance(each, int | float)))
            for name, leaves in steps
        ]

    def abort(self) -> None:
        self._stop()
        self.reset()

    def reset(self) -> None:
        self.steps.clear()
        self._operators.clear()
        self.groups.clear()
        self._uses.clear()
        self._addresses = Addresses(self._name, [])

    def refuse(self, operation: object) -> RuntimeError:
        self._invalidated = RuntimeError(
            f"{operation} needs a tensor's values on the host, which is not permitted when "
            "capturing. Move it out of the capture."
        )
        return self._invalidated

    def note_inputs(self, operator: str, tree: Any) -> None:
        for tensor in _tensors(tree):
            storage = tensor.untyped_storage()
            if storage.nbytes() and _pool_of.get(storage) != self.pool:
                whole = _torch_compat.base_of(tensor)
                key = id(storage), storage.data_ptr()
                self.inputs.setdefault(key, (StorageRef.of(storage, whole), operator))

    def add_step(self, operator: str, step: Callable[[], object], aliases: Any) -> None:
        self.steps.append(step)
        self._operators += operator, aliases
        for alias in _tensors(aliases):
            if (storage := alias.untyped_storage()).nbytes() and id(storage) not in self._uses:
                self._uses[id(storage)] = Use.of(alias, operator)

    def record(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.Tag.inplace_view in op.tags:  # changes a tensor's shape, not its memory
            return op(*args, **kwargs)
        if _reads_values(op, args, kwargs):
            raise self.refuse(op)
        if op.namespace == "c10d":
            self.note_inputs(str(op), (args, kwargs))
            return self._record_collective(op, *_aliased((args, kwargs)))

        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor() has just made its argument
            _pool_of[args[0].untyped_storage()] = self.pool

        written = list(_written(op, args, kwargs))
        earlier = [(_aliased(tensor), tensor.clone()) for tensor in written]
        try:
            result = _run_for_shapes(op, args, kwargs, written)
        finally:  # only now, since ``out=`` may have been resized
            self._undo += ((Use.of(alias, str(op)), values) for alias, values in earlier)
        known = {_storage(tensor) for tensor in _tensors((args, kwargs))}
        fresh = {
            position: _aliased(leaf)
            for position, leaf in enumerate(tree_leaves(result))
            if isinstance(leaf, torch.Tensor) and _storage(leaf) not in known
        }
        for tensor in fresh.values():
            self.nbytes += tensor.nbytes
            self.outputs.append(StorageRef.of(tensor.untyped_storage(), tensor))
            _pool_of[tensor.untyped_storage()] = self.pool
            if tensor.is_floating_point():
                self._undo.append((Use.of(tensor, str(op)), None))
        if written or fresh:
            self.note_inputs(str(op), (args, kwargs))
            aliases = _aliased(args), _aliased(kwargs), fresh
            self.add_step(str(op), functools.partial(_rerun, op, *aliases), aliases)
        return result

    def _record_collective(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Record a ``torch.distributed`` call, and return a finished work handle for it."""
        # Cap its timeout, or gloo and its destructor would wait for all of the group's.
        *others, last = schema_of(op).arguments
        if last.name == "timeout":
            limit = math.ceil(self._timeout.total_seconds() * 1000)
            own = [milliseconds for milliseconds in args[len(others) :] if milliseconds > 0]
            args, kwargs = args[: len(others)], {**kwargs, "timeout": min([limit, *own])}

        def run() -> None:
            handle = tree_leaves(op(*args, **kwargs))[-1]
            try:
                dist.Work.unbox(handle).wait(self._timeout)
            except RuntimeError as error:
                raise ChannelBroken(
                    f"{op} failed in a replay: {summarize(error)}. Check that every rank replays "
                    "the same graphs, then make a new process group."
                ) from error

        self.add_step(str(op), run, args)
        boxed = (argument for argument in args if isinstance(argument, torch.ScriptObject))
        self.groups.append(ProcessGroup.unbox(next(boxed)))  # a reduction's operator comes later
        if self.on_collective is not None:
            names = (argument.name for argument in schema_of(op).arguments)
            arguments = dict(zip(names, args, strict=False))
            self.on_collective(op.overloadpacket.__name__, self.groups[-1], arguments)
        work = _torch_compat.finished_work()
        return (args[0], work) if len(schema_of(op).returns) == 2 else work

    def _stop(self) -> None:
        if self._capturing is not None:
            self._capturing.close()
        self._capturing = self.on_collective = None
        with torch.inference_mode():
            while self._undo:
                use, values = self._undo.pop()
                if use.alias.untyped_storage().nbytes() >= use.nbytes:  # else it has been freed
                    use.alias.fill_(torch.nan) if values is None else use.alias.copy_(values)

    def _replay(self) -> None:
        if capturing_cpu_graph() is not None:
            raise self.refuse("replay()")
        self._addresses.check()
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for step in self.steps:
                step()


class _Operators(DispatchMode):
    def __init__(self, backend: CpuGraph) -> None:
        super().__init__()
        self._backend = backend

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass unwraps itself, and we see what it then does
        if func.namespace in _FUNCTIONAL_COLLECTIVES:
            with self:  # so that the c10d operator inside is recorded, and not run
                return _torch_compat.run_kernel(func, args, kwargs)
        with self:  # inference mode hands composite operators over whole, hiding what they do
            result = func.decompose(*args, **kwargs)
        return self._backend.record(func, args, kwargs) if result is NotImplemented else result


class _OwnGenerator(DispatchMode):
    """Has random operators draw from a new generator, also those inside other operators."""

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.run(func, args, kwargs or {})

    @classmethod
    def run(cls, op: OpOverload, args: Any, kwargs: Any) -> Any:
        if op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags:
            return op(*args, **kwargs)
        names = [argument.name for argument in schema_of(op).arguments]
        if op.namespace != "aten" or "generator" not in names:
            with cls():
                return _torch_compat.run_kernel(op, args, kwargs)
        if (position := names.index("generator")) < len(args):
            return op(*args[:position], torch.Generator(), *args[position + 1 :], **kwargs)
        return op(*args, **{**kwargs, "generator": torch.Generator()})


class _HostReads(TorchFunctionMode):
    """Catches the reads that go around the dispatcher."""

    def __init__(self, backend: CpuGraph) -> None:
        super().__init__()
        self._backend = backend

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise self._backend.refuse(f"{func.__name__}()")
        if func is torch.nn.functional.one_hot:
            func = _one_hot
        return func(*args, **(kwargs or {}))


def _one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """Replace torch's ``one_hot``, which reads the indices on the CPU but not on CUDA."""
    count = num_classes if num_classes >= 0 else int(input.max()) + 1
    return (input.unsqueeze(-1) == torch.arange(count)).long()


def _run_for_shapes(op: OpOverload, args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
    """Run ``op`` for its shapes, on stand-in values if it rejects inputs that hold nothing yet."""

    def harmless(tensor: torch.Tensor) -> torch.Tensor:
        is_output = any(tensor is output for output in written)
        return tensor if is_output else torch.full_like(tensor, int(tensor.is_floating_point()))

    try:
        return _OwnGenerator.run(op, args, kwargs)
    except (RuntimeError, IndexError):
        args, kwargs = tree_map_only(torch.Tensor, harmless, (args, kwargs))
    return _OwnGenerator.run(op, args, kwargs)


def _reads_values(op: OpOverload, args: Any, kwargs: Any) -> bool:
    if op is torch.ops.aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if op is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags))


def _written(op: OpOverload, args: Any, kwargs: Any) -> Iterator[torch.Tensor]:
    for position, argument in enumerate(schema_of(op).arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from _tensors(
                args[position] if position < len(args) else kwargs.get(argument.name)
            )


def _rerun(op: OpOverload, args: Any, kwargs: Any, fresh: dict[int, torch.Tensor]) -> None:
    results = tree_leaves(op(*args, **kwargs))
    for position, tensor in fresh.items():
        if results[position] is not None:  # an output that only a backward pass would need
            tensor.copy_(results[position])


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _aliased(tree: Any) -> Any:
    """Return aliases that keep their memory and layout, whatever later happens to the tensors."""

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        made = tensor.detach()
        if (others := _aliases_of.get(storage := made.untyped_storage())) is None:
            others = _aliases_of[storage] = _Aliases()
        _aliases[id(made)] = others[id(made)] = made
        return made

    return tree_map_only(torch.Tensor, alias, tree)

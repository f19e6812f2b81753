"""Weak references to tensor storages, which remember where the storage was."""

import weakref
from typing import NamedTuple, Self

import torch

from graphlife import _torch_compat


class StorageRef(NamedTuple):
    """A storage's address and size, with the ``dtype`` and ``shape`` of a tensor that used it.

    ``is_owner`` is False for a storage made from a raw address, which may keep no memory alive.
    """

    reference: weakref.ref[torch.UntypedStorage]
    address: int
    nbytes: int
    is_owner: bool
    is_cuda: bool
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, storage: torch.UntypedStorage, tensor: torch.Tensor | None = None) -> Self:
        nbytes = storage.nbytes()
        dtype, shape = (torch.uint8, (nbytes,)) if tensor is None else (tensor.dtype, tensor.shape)
        is_owner, is_cuda = storage.resizable(), storage.device.index is not None
        reference, address = weakref.ref(storage), storage.data_ptr()
        return cls(reference, address, nbytes, is_owner, is_cuda, dtype, tuple(shape))

    def is_current(self) -> bool:
        """Return whether the storage is alive, and still where it was."""
        storage = self.reference()
        if storage is None or storage.nbytes() != self.nbytes:
            return False
        return address_of(storage) == self.address

    def __str__(self) -> str:
        return f"{describe(self.dtype, self.shape)} at {self.address:#x}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{dtype_name(dtype)}{list(shape)}"


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def storage_in(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return a tensor's storage, or None if it has no memory. No code of a subclass runs."""
    with _torch_compat.without_torch_function():
        try:
            storage = _torch_compat.storage_of(tensor)
        except RuntimeError:  # sparse and batched tensors
            return None
    return None if storage.device.type == "meta" else storage


def address_of(storage: torch.UntypedStorage) -> int | None:
    """Return ``data_ptr()``, or None if torch refuses, as for a compiled graph's old output."""
    try:
        return storage.data_ptr()
    except RuntimeError:
        return None

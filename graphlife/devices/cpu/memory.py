"""Memory shared between processes on one host."""

import ctypes
import mmap
import os
from typing import Self

from graphlife.core.deadline import Deadline
from graphlife.core.errors import HandleGone

NAME = "graphlife-channel"


class SharedBuffer:
    """An anonymous file, which peers open through ``/proc``. A killed rank leaves none behind."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        self._descriptor = descriptor

    @classmethod
    def create(cls, nbytes: int) -> Self:
        buffer = cls._adopt(os.memfd_create(NAME), nbytes)
        ctypes.memset(buffer.address, 0xFF, nbytes)
        return buffer

    @classmethod
    def open(cls, handle: str) -> Self:
        try:
            descriptor = os.open(handle, os.O_RDWR)
        except (FileNotFoundError, ProcessLookupError, PermissionError) as error:
            raise HandleGone(str(error)) from error  # a dying process's files belong to root
        return cls._adopt(descriptor, None)

    @classmethod
    def _adopt(cls, descriptor: int, nbytes: int | None) -> Self:
        try:
            if nbytes is not None:
                os.ftruncate(descriptor, nbytes)
            return cls(descriptor)
        except BaseException:
            os.close(descriptor)
            raise

    @property
    def handle(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def load(self, offset: int) -> int:
        with memoryview(self.memory) as raw, raw.cast("I") as words:
            return words[offset // 4]

    def store(self, offset: int, word: int, deadline: Deadline | None = None) -> None:
        with memoryview(self.memory) as raw, raw.cast("I") as words:
            words[offset // 4] = word

    def close(self) -> None:
        self.memory.close()
        os.close(self._descriptor)


class SharedMemory:
    """The CPU's only transport."""

    granularity = mmap.PAGESIZE

    def export(self, nbytes: int, deadline: Deadline) -> SharedBuffer:
        return SharedBuffer.create(nbytes)

    def attach(self, handle: str) -> SharedBuffer:
        return SharedBuffer.open(handle)

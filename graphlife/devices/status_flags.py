"""The host side of a channel's error and cancel words, and of what names a failed call."""

import ctypes
import mmap

DESCRIPTION_BYTES = 192


class HostFlags:
    """A page that Python owns, so that reading it stays safe after `close`."""

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.error = ctypes.c_uint32.from_buffer(self._page, 0)
        self.cancel = ctypes.c_uint32.from_buffer(self._page, 4)
        description = ctypes.c_char * DESCRIPTION_BYTES
        self.own_call = description.from_buffer(self._page, 8)
        self.peer_call = description.from_buffer(self._page, 8 + DESCRIPTION_BYTES)

    def close(self) -> None:
        """The page goes with its last reader."""

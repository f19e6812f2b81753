"""The host side of a channel's error and cancel words."""

import ctypes
import mmap


class HostFlags:
    """A page that Python owns, so that reading the words stays safe after `close`."""

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        self.error = ctypes.c_uint32.from_buffer(self._page, 0)
        self.cancel = ctypes.c_uint32.from_buffer(self._page, 4)

    def close(self) -> None:
        """The page goes with its last reader."""

"""What a kernel's symbol tells: a name for people, and which parameters are pointers."""

import ctypes
import functools
import re

_LONGEST = 200
_POINTERS = re.compile(r".*\*( (const|restrict))*|(std::array|[\w:]*::Array)<[^<>]*\*, \d+\w*>")


def readable(symbol: str) -> str:
    name = _demangled(symbol).removeprefix("void ")
    return name if len(name) <= _LONGEST else f"{name[:_LONGEST]}..."


def is_pointer(symbol: str, sizes: tuple[int, ...], parameter: int) -> bool:
    """Whether an address found in this parameter can be neither padding nor a number.

    Triton and ``extern "C"`` kernels carry no types. There, a whole parameter counts.
    """
    if not symbol.startswith("_Z"):
        return sizes[parameter] == 8
    types = _parameter_types(_demangled(symbol))
    return len(types) == len(sizes) and _POINTERS.fullmatch(types[parameter]) is not None


def _parameter_types(signature: str) -> list[str]:
    """Read from the end, since a template's arguments may hold anything."""
    types: list[str] = []
    depth, end = 0, len(signature) - 1
    for position in range(end, -1, -1):
        character = signature[position]
        depth += (character in ")>}]") - (character in "(<{[")
        if depth == 0 or (depth == 1 and character == ","):
            types.insert(0, signature[position + 1 : end].strip())
            end = position
        if depth == 0:
            break
    return types


@functools.cache
def _demangled(symbol: str) -> str:
    if not symbol.startswith("_Z"):
        return symbol
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]  # torch has loaded it
    demangle.restype = ctypes.c_void_p
    text = demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))
    if text is None:
        return symbol
    try:
        return ctypes.string_at(text).decode()
    finally:
        ctypes.CDLL(None).free(ctypes.c_void_p(text))

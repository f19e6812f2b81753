"""Detects a hung device, and cancels graphlife's own kernels in case they are the cause."""

from graphlife import _torch_compat
from graphlife.core import events, ledger
from graphlife.core.deadline import GRACE, Deadline
from graphlife.core.device import Device, synchronize_on_thread
from graphlife.core.errors import DeadlineExceeded, GraphlifeError, summarize
from graphlife.devices.selection import resolve


def gpus_in_use() -> set[Device]:
    return {resolve(index, "a process group") for index in _torch_compat.gpus_in_use()}


def device_is_hung(devices: set[Device], timeout: float) -> bool:
    """Wait for ``timeout``, cancel our kernels if need be, and return whether work still runs."""
    if not device_is_busy(devices, timeout):
        return False
    _cancel_our_kernels(timeout)
    return device_is_busy(devices, GRACE)


def device_is_busy(devices: set[Device], timeout: float) -> bool:
    deadline = Deadline(timeout)
    for device in devices:
        try:
            synchronize_on_thread(device, deadline)
        except DeadlineExceeded:
            return True
        except GraphlifeError as error:  # the release that follows raises the same error
            events.info("device.unready", device=str(device.name), error=summarize(error))
    return False


def _cancel_our_kernels(waited: float) -> None:
    entries = ledger.live_entries()
    if serials := [entry.serial for entry in entries if entry.info.kind == "channel"]:
        message = (
            f"breaking every channel, because the device is still busy after {waited:g} s. "
            "To go on, close their sessions and communicators on all ranks, and make new ones."
        )
        events.warning("device.stuck", message, serials=serials)
    for entry in entries:
        entry.stop_waiting()

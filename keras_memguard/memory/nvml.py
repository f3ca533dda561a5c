"""NVML's view of the cards that this process can see: who holds how much of each.

A missing driver, or a field that it withholds (Windows, WSL, containers), reads as None.
"""

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import psutil


class Holder(NamedTuple):
    pid: int
    name: str
    used: int | None


class Card(NamedTuple):
    name: str | None
    uuid: str | None
    total: int | None
    free: int | None
    reserved: int | None  # By this process, in use or not.
    others: int | None
    holders: list[Holder]  # Other processes, largest first.


@functools.cache
def _library() -> Any:
    import pynvml  # Here, as it takes longer to import than this whole package.

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(function: str, *args: Any) -> Any:
    return _call("nvmlDevice" + function, *args)


def _call(function: str, *args: Any) -> Any:
    nvml = _library()
    try:
        return getattr(nvml, function)(*args) if nvml else None
    except nvml.NVMLError, UnicodeDecodeError:  # WSL has returned names that are not text.
        return None


def _instances(handle: Any) -> list[Any]:
    """The MIG instances of a card."""
    if not (_ask("GetMigMode", handle) or [0])[0]:
        return []
    slots = range(_ask("GetMaxMigDeviceCount", handle) or 0)
    return [found for i in slots if (found := _ask("GetMigDeviceHandleByIndex", handle, i))]


def _pci_order(handle: Any) -> tuple[int, ...]:
    pci = _ask("GetPciInfo", handle)
    return (pci.domain, pci.bus, pci.device) if pci else ()


def _lookup(entry: str, physical: list[Any]) -> Any:
    """The handle for one entry of CUDA_VISIBLE_DEVICES: an index, or the start of a UUID."""
    if entry.isdigit():
        return physical[int(entry)] if int(entry) < len(physical) else None
    if entry.startswith("MIG-"):
        return _ask("GetHandleByUUID", entry)
    matches = [handle for handle in physical if entry and (_ask("GetUUID", handle) or "").startswith(entry)]
    return matches[0] if len(matches) == 1 else None


def _visible(names: Mapping[int, str]) -> list[Any]:
    found = (_ask("GetHandleByIndex", i) for i in range(_ask("GetCount") or 0))
    physical = sorted(filter(None, found), key=_pci_order)
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(physical))))).split(",")
    handles: list[Any] = []
    for ordinal, entry in enumerate(map(str.strip, entries)):
        if not (handle := _lookup(entry, physical)):
            break  # As CUDA does, at the first entry that is not valid.
        # CUDA counts the fastest card first unless told otherwise, so among unlike cards go by name.
        if entry.isdigit() and ordinal in names and _ask("GetName", handle) != names[ordinal]:
            alike = [h for h in physical if _ask("GetName", h) == names[ordinal] and h not in handles]
            handle = next(filter(_runs_us, alike), alike[0] if alike else handle)
        handles.append(handle)
    return [(_instances(handle) or [handle])[0] for handle in handles]


def _runs_us(handle: Any) -> bool:
    return any(process.pid == os.getpid() for process in _ask("GetComputeRunningProcesses", handle) or ())


def _process_name(pid: int) -> str:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).name()
    return "unknown"


def _read(handle: Any) -> Card:
    # Version 1 of this call counts the driver's own reserve as used.
    memory = _ask("GetMemoryInfo", handle, _library().nvmlMemory_v2)
    listed = _ask("GetComputeRunningProcesses", handle) or ()
    used = {process.pid: process.usedGpuMemory for process in listed}
    # In a container NVML lists the host's process numbers, so ours may not be found.
    reserved = used.pop(os.getpid(), None)
    holders = [Holder(pid, _process_name(pid), size) for pid, size in used.items()]
    return Card(
        name=_ask("GetName", handle),
        uuid=_ask("GetUUID", handle),
        total=memory.total if memory else None,
        free=memory.free if memory else None,
        reserved=reserved,
        others=memory.used - reserved if memory and reserved is not None else None,
        holders=sorted(holders, key=lambda holder: -(holder.used or 0)),
    )


def driver() -> str | None:
    """Its version."""
    return _call("nvmlSystemGetDriverVersion")


def cards(names: Mapping[int, str]) -> dict[int, Card]:
    """By CUDA's number, the cards that the framework has given `names` for; with none, all that are visible."""
    return {number: _read(handle) for number, handle in enumerate(_visible(names)) if number in names or not names}

"""Makes glibc return freed memory to the system, in a process that runs only a station.

A program that uses the SDK controls its own heap, so the other functions have no effect before `configure_allocator`.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
# Both grow to tens of MB unless they are set. At glibc's initial 128 kB, each batch of a round page-faults on its
# tensors again, which takes a third of the round's time.
_MMAP_THRESHOLD_BYTES = 768 * 1024
_TRIM_THRESHOLD_BYTES = 4 * 1024 * 1024
_DESCRIPTORS = Path("/proc/self/fd")

_glibc: ctypes.CDLL | None = None


def configure_allocator() -> None:
    """Use one arena for all threads, and unmap large blocks when they are freed. Call it before any thread starts."""
    global _glibc
    library = ctypes.CDLL(None)
    if hasattr(library, "malloc_trim"):
        library.mallopt(_M_ARENA_MAX, 1)
        library.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        library.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        _glibc = library


def trim_heap() -> None:
    """Return all free heap pages to the system. By default glibc returns only those at the top of the heap."""
    if _glibc:
        _glibc.malloc_trim(0)


@contextmanager
def create_memory_file(content: bytes) -> Iterator[Path | None]:
    """Yield the path of a file with `content` that uses no disk and is freed after the block, or None."""
    descriptor = _glibc.memfd_create(b"fedgame", 0) if _glibc and _DESCRIPTORS.is_dir() else -1
    if descriptor < 0:
        yield None
        return
    with os.fdopen(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        yield _DESCRIPTORS / str(descriptor)

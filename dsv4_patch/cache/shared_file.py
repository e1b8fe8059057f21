"""A file in memory, which a launcher shares with the API servers that it starts.

It has no name, and is not in /dev/shm. So two servers cannot meet in it, a container's small
/dev/shm does not limit it, and it is gone when the last process ends, even after a crash. Only a
process that may read the launcher's memory can open it.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_NAME = "dsv4-patch-routing"
_CLOSE_ON_EXEC = 1
_PATH_VARIABLE = "DSV4_PATCH_ROUTING_FILE"


def new_file() -> int:
    """Returns an empty file's descriptor. Conda's Python has no `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    if create is None:
        raise OSError("the C library has no memfd_create")
    if (descriptor := int(create(_NAME.encode(), _CLOSE_ON_EXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


@contextmanager
def offered_to_children() -> Iterator[None]:
    """Processes that start meanwhile can open a new, empty file for as long as this one lives."""
    os.environ[_PATH_VARIABLE] = f"/proc/{os.getpid()}/fd/{new_file()}"
    try:
        yield
    finally:
        del os.environ[_PATH_VARIABLE]


def open_offered() -> int:
    """Returns a descriptor of the launcher's file, or raises OSError."""
    path = os.environ.get(_PATH_VARIABLE)
    if not path or not os.readlink(path).startswith(f"/memfd:{_NAME}"):
        raise FileNotFoundError("the launcher has offered no shared memory")
    return os.open(path, os.O_RDWR)

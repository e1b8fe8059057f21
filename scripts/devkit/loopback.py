"""Runs a command in a network namespace that has only loopback: Mooncake listens everywhere."""

import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def on_loopback_only(*command: str | Path) -> list[str | Path]:
    """Wraps a command. Running it needs unprivileged user namespaces, or root."""
    return ["unshare", "--map-root-user", "--net", sys.executable, "-I", __file__, *command]


if __name__ == "__main__":
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
    os.execv(sys.argv[1], sys.argv[1:])

"""What a server's API process has used."""

import json
import os
import urllib.request
from pathlib import Path
from typing import Any

from devkit.server import DIRECT, Server


def cpu_seconds(server: Server, body: dict[str, Any], path: str = "/v1/chat/completions") -> float:
    """For answering this request."""
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    before = _cpu_so_far(server)
    with DIRECT.open(request) as response:
        response.read()
    return _cpu_so_far(server) - before


def resident_mib(server: Server) -> float:
    pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def _cpu_so_far(server: Server) -> float:
    fields = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

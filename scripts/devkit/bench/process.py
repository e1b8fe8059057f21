"""What a server's API process has used."""

import json
import os
import time
import urllib.request
from pathlib import Path
from typing import Any

from devkit.server import DIRECT, Server


def cpu_seconds(server: Server, body: dict[str, Any], path: str = "/v1/chat/completions") -> float:
    """The CPU time that the API server spends on answering this request."""
    request = json_request(server, path, json.dumps(body).encode())
    before = cpu_so_far(server)
    with DIRECT.open(request) as response:
        response.read()
    return cpu_so_far(server) - before


def json_request(server: Server, path: str, content: bytes) -> urllib.request.Request:
    return urllib.request.Request(server.url + path, content, {"Content-Type": "application/json"})


def resident_mib(server: Server) -> float:
    pages = int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def cpu_so_far(server: Server) -> float:
    """Reads Linux's CPU clock for the process, as /proc counts only in steps of 10 ms."""
    return time.clock_gettime((~server.process.pid << 3) | 2)

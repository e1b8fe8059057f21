"""Starts an image's Pythons from a zygote, which spares each of them most of its imports."""

import json
import os
import select
import signal
import socket
import struct
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from devkit.image import Command, Image, Process, Streams
from devkit.server import FORK

# -P keeps this folder's modules off the path.
_ZYGOTE = ("-P", Path(__file__).with_name("zygote.py"))
# Each has imported vllm, which takes about 300 MB.
_MOST_SERVER_ZYGOTES = 3
_START_SECONDS = 300


class _Forked:
    """A child of a zygote. Its process id and then its exit status arrive on a pipe."""

    def __init__(self, reports: int) -> None:
        self._reports = reports
        self._status: int | None = None
        self.pid = self._next_report()

    def poll(self) -> int | None:
        return self._status_within(0)

    def terminate(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def wait(self, timeout: float | None = None) -> int:
        if (status := self._status_within(timeout)) is None:
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout or 0)
        return status

    def _status_within(self, seconds: float | None) -> int | None:
        if self._status is None and select.select([self._reports], [], [], seconds)[0]:
            self._status = self._next_report()
            os.close(self._reports)
        return self._status

    def _next_report(self) -> int:
        if not select.select([self._reports], [], [], _START_SECONDS)[0]:
            raise TimeoutError(f"the zygote has not answered in {_START_SECONDS} s")
        if not (report := os.read(self._reports, struct.calcsize("i"))):
            raise RuntimeError("the zygote has died")
        return int(struct.unpack("i", report)[0])


def _fork(
    zygote: socket.socket, arguments: Command, streams: Streams, variables: dict[str, str]
) -> _Forked:
    request = json.dumps([arguments, variables], default=str).encode()
    reading, writing = os.pipe()
    socket.send_fds(zygote, [request], [*(each.fileno() for each in streams), writing])
    os.close(writing)
    return _Forked(reading)


@dataclass(frozen=True)
class _ForkingImage(Image):
    """Forks a Python whose variables include `FORK`. Any other starts cold, like an operator's."""

    cleanup: ExitStack
    # By their variables, and in the order of their last use.
    _server_zygotes: dict[frozenset[tuple[str, str]], socket.socket] = field(default_factory=dict)

    def launch(self, command: Command, streams: Streams, **variables: str) -> Process:
        python, *arguments = command
        if python != self.python or not FORK.items() <= variables.items():
            return super().launch(command, streams, **variables)
        if [*command[:3]] == [*self.vllm, "serve"]:
            return _fork(self._server_zygote(variables), arguments, streams, {})
        return _fork(self._zygote, arguments, streams, variables)

    def _server_zygote(self, variables: dict[str, str]) -> socket.socket:
        """vllm and the overlay read some variables as they are imported, so all must be equal."""
        zygotes, key = self._server_zygotes, frozenset(variables.items())
        zygotes[key] = zygotes.pop(key) if key in zygotes else self._start_server_zygote(variables)
        if len(zygotes) > _MOST_SERVER_ZYGOTES:
            zygotes.pop(next(iter(zygotes))).close()
        return zygotes[key]

    def _start_server_zygote(self, variables: dict[str, str]) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, theirs.makefile() as requests, open(os.devnull, "w") as nowhere:
            streams = Streams(requests, nowhere, nowhere)
            process = _fork(self._zygote, ["--servers", self.vllm[1]], streams, variables)
        self.cleanup.callback(process.wait)
        return self.cleanup.enter_context(ours)

    @cached_property
    def _zygote(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            process = subprocess.Popen(
                [self.python, *_ZYGOTE],
                env=self.environment(),
                cwd=self.folder,
                stdin=theirs.fileno(),
            )
        self.cleanup.enter_context(process)
        return self.cleanup.enter_context(ours)


@contextmanager
def forking(image: Image) -> Iterator[Image]:
    with ExitStack() as cleanup:
        yield _ForkingImage(image.stack, image.folder, cleanup)

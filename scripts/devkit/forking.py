"""Starts servers from a zygote, which spares each of them most of its imports."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from devkit.image import Image, Process


@dataclass(frozen=True)
class _Forked:
    """It is the zygote's child, so its exit status is not known here."""

    pid: int

    def poll(self) -> int | None:
        return None if Path(f"/proc/{self.pid}").exists() else 1

    def terminate(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)

    def wait(self, timeout: float | None = None) -> int:
        began = time.monotonic()
        while (status := self.poll()) is None:
            if timeout and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired("vllm serve", timeout)
            time.sleep(0.05)
        return status


@dataclass(frozen=True)
class _ForkingImage(Image):
    zygote: "subprocess.Popen[str]"
    answers: TextIO

    def start(self, command: Sequence[str | Path], log: Path, **variables: str) -> Process:
        """A server that is to spawn its engine starts cold, as an operator's does."""
        is_forking = variables.get("VLLM_WORKER_MULTIPROC_METHOD") == "fork"
        # The zygote has read its path already.
        if command[:2] != self.vllm or not is_forking or "PYTHONPATH" in variables:
            return super().start(command, log, **variables)
        log.write_bytes(b"")
        launch = json.dumps([command[1:], variables, log], default=str)
        print(launch, file=self.zygote.stdin, flush=True)
        return _Forked(int(self.answers.readline()))


@contextmanager
def forking(image: Image) -> Iterator[Image]:
    reading, writing = os.pipe()
    with (
        open(reading) as answers,
        subprocess.Popen(
            # -P keeps this folder's modules off the path.
            [image.python, "-P", Path(__file__).with_name("zygote.py"), str(writing)],
            env=image.environment(),
            cwd=image.folder,
            stdin=subprocess.PIPE,
            pass_fds=[writing],
            text=True,
        ) as zygote,
    ):
        os.close(writing)
        yield _ForkingImage(image.stack, image.folder, zygote, answers)

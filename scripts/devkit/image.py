"""A throwaway layer on a stack, so that installing the overlay leaves the cached stack stock."""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any, NamedTuple, Protocol

from devkit.cache import CACHE, REPO, run
from devkit.stacks import stack_prefix

_LOCAL_ONLY = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# The models are tiny, and several processes share the cores.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# The caller's own vllm settings must not leak in; without bytecode each start takes a minute more.
_NOT_INHERITED = ("VLLM_", "USE_MULTI_BLOCK_POOL", "PYTHONDONTWRITEBYTECODE", "PYTHONPATH")
_COMMAND_SECONDS = 400
# Names a file that each image gets in place of the checkout's lock.
OTHER_LOCK = "DSV4_TEST_LOCK"


Command = Sequence[str | Path]


class Streams(NamedTuple):
    stdin: IO[Any]
    stdout: IO[Any]
    stderr: IO[Any]


class Process(Protocol):
    @property
    def pid(self) -> int: ...
    def poll(self) -> int | None: ...
    def terminate(self) -> None: ...
    def wait(self, timeout: float | None = None) -> int: ...


@dataclass(frozen=True)
class Image:
    stack: Path
    folder: Path

    @classmethod
    def create(cls, stack_name: str, folder: Path) -> "Image":
        stack = stack_prefix(stack_name)
        run(stack / "bin/python", "-m", "venv", "--system-site-packages", "--without-pip", folder)
        return cls(stack, folder)

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    @property
    def command(self) -> Path:
        return self.folder / "bin" / "dsv4-patch"

    @property
    def vllm(self) -> list[str | Path]:
        return [self.python, self.stack / "bin" / "vllm"]

    @property
    def installed_lock(self) -> Path:
        (path,) = self.folder.glob("lib/*/site-packages/dsv4_patch/patches/lock.json")
        return path

    def install_overlay(self) -> None:
        run(self.python, "-m", "pip", "install", copy_checkout(self.folder / "checkout"))
        if other_lock := os.environ.get(OTHER_LOCK):
            shutil.copy(other_lock, self.installed_lock)

    def launch(self, command: Command, streams: Streams, **variables: str) -> Process:
        """Starts a command in a process group of its own."""
        return subprocess.Popen(
            command,
            env=self.environment(**variables),
            cwd=self.folder,
            start_new_session=True,
            **streams._asdict(),
        )

    def run(self, command: Command, **variables: str) -> "subprocess.CompletedProcess[str]":
        """Runs a command to its end, and returns its status and output."""
        with open(os.devnull) as stdin, TemporaryFile("w+") as out, TemporaryFile("w+") as err:
            with ending(self.launch(command, Streams(stdin, out, err), **variables)) as process:
                status = process.wait(_COMMAND_SECONDS)
            out.seek(0)
            err.seek(0)
            return subprocess.CompletedProcess(command, status, out.read(), err.read())

    def environment(self, **variables: str) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        private = {
            # vllm-ascend writes a file under ~/.config at every start.
            "HOME": str(self.folder),
            "VLLM_CACHE_ROOT": str(CACHE / "vllm" / self.stack.name),
        }
        return {**inherited, **_LOCAL_ONLY, **_ONE_THREAD, **private, **variables}


@contextmanager
def ending(process: Process) -> Iterator[Process]:
    """Ends the process on leaving the block, with all that it has started."""
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(20)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def temporary_image(stack_name: str) -> Iterator[Image]:
    """Makes an image that has the overlay installed, and deletes it afterwards."""
    with TemporaryDirectory(prefix="dsv4-image-") as folder:
        image = Image.create(stack_name, Path(folder))
        image.install_overlay()
        yield image


def copy_checkout(destination: Path) -> Path:
    """Building in place would leave a build/ folder whose stale files reach later wheels."""
    leftovers = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    return Path(shutil.copytree(REPO, destination, symlinks=True, ignore=leftovers))

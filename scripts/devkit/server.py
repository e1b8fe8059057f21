"""Runs the real `vllm serve` on loopback, by default with the scripted worker."""

import os
import socket
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import SystemRandom

from devkit.image import Command, Image, Process, Streams, ending
from devkit.stacks import RECIPES

OVERLAY_ON = {"VLLM_ASCEND_APPLY_DSV4_PATCH": "1"}
PREFIX_CACHE = {"VLLM_ASCEND_DSV4_ENABLE": "prefix-cache"}
# Forking saves importing everything again, but would hide a hook that fails in a spawned process.
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
RC3_V4 = {"USE_MULTI_BLOCK_POOL": "1"}
V4_FLAGS = (
    *("--tokenizer-mode", "deepseek_v4", "--tool-call-parser", "deepseek_v4"),
    *("--enable-auto-tool-choice", "--reasoning-parser", "deepseek_v4"),
)
# The production launch command, except that it has one rank and no CPU binding.
PRODUCTION_FLAGS = (
    *("--max_model_len", "131072", "--max-num-batched-tokens", "8192", "--max-num-seqs", "16"),
    *("--tensor-parallel-size", "1", "--enable-expert-parallel", "--quantization", "ascend"),
    "--async-scheduling",
    *("--speculative-config", '{"num_speculative_tokens": 1, "method": "mtp"}'),
    *("--additional-config", '{"multistream_overlap_shared_expert": true}'),
    *("--compilation-config", '{"cudagraph_mode":"FULL_DECODE_ONLY"}'),
    *V4_FLAGS,
)
# A proxy cannot reach loopback.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
SCRIPTED_WORKER = ("--enforce-eager", "--worker-cls", "dsv4_twin.scripted_worker.ScriptedWorker")
_PORTS = range(10_000, 32_000)
_START_SECONDS = 300


class ServerExited(Exception):
    """`vllm serve` did not come up. The message is its log."""


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    process: Process


@contextmanager
def serve(
    image: Image,
    model: Path,
    flags: Sequence[str],
    worker: Sequence[str] = SCRIPTED_WORKER,
    subcommand: Sequence[str] = ("serve",),
    **variables: str,
) -> Iterator[Server]:
    for may_try_again in (True, False):
        port = free_port()
        log = image.folder / f"server-{port}.log"
        address = ("--host", "127.0.0.1", "--port", str(port))
        command = [*image.vllm, *subcommand, model, *flags, *worker, *address]
        with background(image, command, log, **variables) as process:
            server = Server(f"http://127.0.0.1:{port}", log, process)
            if _becomes_healthy(server):
                yield server
                return
            # vllm picks its ranks' ports well before it binds them, so another socket may take one.
            output = log.read_text()
            if not (may_try_again and "address already in use" in output.lower()):
                raise ServerExited(output)


def background(
    image: Image, command: Command, log: Path, **variables: str
) -> AbstractContextManager[Process]:
    """Runs a command for the length of a `with` block."""
    with open(os.devnull) as stdin, log.open("w") as output:
        return ending(image.launch(command, Streams(stdin, output, output), **variables))


def production_flags(stack: str) -> list[str]:
    """vllm alone knows no Ascend quantisation."""
    unknown = () if RECIPES[stack].vllm_ascend else ("--quantization", "ascend")
    return [flag for flag in PRODUCTION_FLAGS if flag not in unknown]


def mtp(drafts: int) -> tuple[str, str]:
    return "--speculative-config", f'{{"num_speculative_tokens": {drafts}, "method": "mtp"}}'


def dspark(drafts: int) -> tuple[str, str]:
    return "--speculative-config", f'{{"num_speculative_tokens": {drafts}, "method": "dspark"}}'


def free_port() -> int:
    """Picks a port that Linux gives to no other socket by itself, as the server binds it later."""
    while True:
        port = SystemRandom().choice(_PORTS)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def _becomes_healthy(server: Server) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), DIRECT.open(f"{server.url}/health", timeout=5):
            return True
        time.sleep(0.1)
    return False

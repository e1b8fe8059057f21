"""Runs in an image. It imports vllm's heavy dependencies once, then forks a server for each line.

It never imports vllm, so each server meets the overlay's hook under its own variables.
"""

import gc
import json
import os
import runpy
import signal
import site
import sys
from contextlib import suppress
from importlib import import_module
from typing import Any

_HEAVY = (
    *("torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor"),
    *("torchvision", "networkx", "pandas", "scipy.linalg", "scipy.signal", "numba"),
    *("transformers.modeling_utils", "transformers.processing_utils", "xgrammar"),
    *("openai.types.chat", "openai.types.responses", "fastapi", "aiohttp"),
    "mistral_common.tokens.tokenizers.mistral",
)


def _wait_for_a_launch() -> Any:
    """Returns in each child."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with open(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            if not (child := os.fork()):
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return json.loads(line)
            print(child, file=answers, flush=True)
    raise SystemExit


def _become(arguments: list[str], variables: dict[str, str], log: str) -> None:
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY), 1)
    os.dup2(1, 2)
    os.environ.update(variables)
    site.addsitedir(site.getsitepackages()[0])
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    for name in _HEAVY:
        with suppress(ImportError):
            import_module(name)
    assert "vllm" not in sys.modules
    gc.freeze()
    _become(*_wait_for_a_launch())

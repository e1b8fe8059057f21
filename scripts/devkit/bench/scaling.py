"""How the costs of prompts and parsing grow with their length, on vllm 0.36.0."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from devkit.bench.agent_chats import agent_chat, as_chat_completion
from devkit.bench.figure import Figure
from devkit.bench.frontend import FLAGS, STACK
from devkit.bench.process import cpu_seconds, resident_mib
from devkit.cache import REPO
from devkit.image import Image, temporary_image
from devkit.models import TINY_V4, tokenizer_file, write_model
from devkit.server import FORK, OVERLAY_ON, Server, serve
from devkit.tools import tools_python
from dsv4_patch.chat.token_cache import DEFAULT_BYTES

_CHATS, _ROUNDS_A_CHAT = 1000, 30


def measure() -> Iterator[Figure]:
    with temporary_image(STACK) as image:
        model = write_model(image.folder / "model", TINY_V4)
        yield from _parsing(image, model)
        with serve(image, model, FLAGS, **FORK, **OVERLAY_ON) as patched:
            yield from _memory(patched)
            short, long = (_first_turn_seconds(patched, rounds) for rounds in (100, 1000))
            basis = f"{long:.2f} s against {short:.2f} s, nothing cached"
            yield Figure("API server CPU, 1M tokens over 100k", long / short, "x", 12, basis)


def _chat(seed: int, rounds: int) -> dict[str, Any]:
    return as_chat_completion(agent_chat(seed, rounds, "Go on."))


def _first_turn_seconds(server: Server, rounds: int) -> float:
    script = {"vllm_xargs": {"script": "Hm.</think>Done."}}
    return min(cpu_seconds(server, _chat(-rounds - each, rounds) | script) for each in range(3))


def _memory(server: Server) -> Iterator[Figure]:
    resident = [resident_mib(server)]
    for seed in range(1, 1 + _CHATS):
        cpu_seconds(server, _chat(seed, _ROUNDS_A_CHAT), "/tokenize")
        resident.append(resident_mib(server))
    late = max(resident) - max(resident[: _CHATS * 2 // 3])
    basis = f"the cache's bound is {DEFAULT_BYTES >> 20} MiB; the last third added {late:.0f} MiB"
    what = f"API server growth over {_CHATS} chats of {_ROUNDS_A_CHAT}k tokens"
    yield Figure(what, max(resident) - resident[0], " MiB", 1.5 * (DEFAULT_BYTES >> 20), basis)


def _parsing(image: Image, model: Path) -> Iterator[Figure]:
    def run(python: Path, *arguments: str | Path, **variables: str) -> Any:
        command = [python, Path(__file__).parent / "in_stack/token_costs.py", *arguments]
        done = subprocess.run(
            command, env=image.environment(**variables), stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout.splitlines()[-1])

    served = run(image.python, "served", model)
    bare = run(tools_python(), "bare", tokenizer_file(), PYTHONPATH=str(REPO))
    for reply, costs in served.items():
        ours, theirs = costs["ours at 1k"], costs["stock at 1k"]
        basis = f"{ours:.1f} µs against {theirs:.1f} µs"
        yield Figure(f"parser CPU per streamed token, {reply}", ours / theirs, "x", 0.5, basis)
        long = costs["ours at 100k"]
        basis = f"{long:.1f} µs; stock takes {costs['stock at 10k']:.1f} µs at 10k"
        yield Figure("the same at 100k tokens over 1k", long / ours, "x", 1.3, basis)
        basis = f"deepseek-recipe takes {bare[reply]['recipe']:.1f} µs"
        yield Figure("the bare parser", bare[reply]["ours"], " µs", None, basis)

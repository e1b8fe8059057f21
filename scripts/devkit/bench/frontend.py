"""Prompts and parsing beside stock vllm 0.36.0, the newest release."""

import json
import subprocess
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from devkit.bench.figure import Figure
from devkit.bench.process import cpu_seconds, resident_mib
from devkit.cache import REPO
from devkit.image import Image, temporary_image
from devkit.models import TINY_V4, tokenizer_file, write_model
from devkit.server import FORK, OVERLAY_ON, V4_FLAGS, Server, serve
from devkit.tools import tools_python
from dsv4_patch.chat.token_cache import DEFAULT_BYTES

_STACK = "vllm-0.36.0"
_FLAGS = ("--max-model-len", "1048576", "--max-num-batched-tokens", "65536", *V4_FLAGS)
_TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
# A round of this chat is about 1,000 tokens.
_ROUND_CHARACTERS = (400, 3400)
_NEXT_TURNS = 10
_CHATS, _ROUNDS_A_CHAT = 1000, 30


def measure() -> Iterator[Figure]:
    with temporary_image(_STACK) as image:
        model = write_model(image.folder / "model", TINY_V4)
        yield from _parsing(image, model)
        with (
            serve(image, model, _FLAGS, **FORK) as stock,
            serve(image, model, _FLAGS, **FORK, **OVERLAY_ON) as patched,
        ):
            theirs, ours = (_next_turn_seconds(server) for server in (stock, patched))
            basis = f"{ours * 1e3:.0f} ms against {theirs * 1e3:.0f} ms"
            yield Figure("API server CPU, next turn of 100k tokens", ours / theirs, "x", 0.2, basis)
            yield from _memory(patched)
            short, long = (_first_turn_seconds(patched, rounds) for rounds in (100, 1000))
            basis = f"{long:.2f} s against {short:.2f} s, nothing cached"
            yield Figure("API server CPU, 1M tokens over 100k", long / short, "x", 12, basis)


@cache
def _corpus() -> str:
    """Code, comments and prose, as an agent reads."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "".join(path.read_text(errors="replace") for path in sources)


def _chat(seed: int, rounds: int) -> dict[str, Any]:
    """A longer one of the same seed begins with the shorter."""
    rng, corpus = Random(seed), _corpus()
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Read the library."}]
    for number in range(rounds):
        starts = (rng.randrange(len(corpus) - size) for size in _ROUND_CHARACTERS)
        thought, file = (
            corpus[at : at + n] for at, n in zip(starts, _ROUND_CHARACTERS, strict=True)
        )
        function = {"name": "read", "arguments": json.dumps({"path": f"{number}.py", "line": 1})}
        call = {"id": str(number), "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": "", "reasoning": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": str(number), "content": file},
        ]
    return {"messages": messages, "tools": _TOOLS}


def _turn_seconds(server: Server, seed: int, rounds: int) -> float:
    return cpu_seconds(server, _chat(seed, rounds) | {"vllm_xargs": {"script": "Hm.</think>Done."}})


def _next_turn_seconds(server: Server) -> float:
    _, *later = (_turn_seconds(server, 0, 100 + turn) for turn in range(1 + _NEXT_TURNS))
    return sum(later) / len(later)


def _first_turn_seconds(server: Server, rounds: int) -> float:
    return min(_turn_seconds(server, -(rounds + attempt), rounds) for attempt in range(3))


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

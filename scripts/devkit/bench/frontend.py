"""The API server's CPU time in each API, beside stock vllm 0.36.0, with fastokens and without."""

from collections.abc import Callable, Iterator
from itertools import count, islice, product
from random import Random
from statistics import median_low
from typing import NamedTuple

from devkit.bench.agent_chats import BODY_BY_PATH, Chat, agent_chat, excerpt
from devkit.bench.figure import Figure
from devkit.bench.process import cpu_seconds
from devkit.fastokens import serving_with_fastokens
from devkit.image import temporary_image
from devkit.models import TINY_V4, write_model
from devkit.server import FORK, OVERLAY_ON, V4_FLAGS, Server, serve

STACK = "vllm-0.36.0"
FLAGS = (
    *("--max-model-len", "1048576", "--max-num-batched-tokens", "65536", *V4_FLAGS),
    *("--served-model-name", "v4", "--default-chat-template-kwargs", '{"thinking": true}'),
)
_TARGETS = {"cold": 1.1, "next turn": 0.1}
_CHARACTERS_PER_TOKEN = 4
_REPLY_CHARACTERS = 500 * _CHARACTERS_PER_TOKEN
_CALL = (
    '</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="read">\n'
    '<｜DSML｜parameter name="path" string="true">{}</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
_SEEDS = count()


class _Case(NamedTuple):
    # Gives the turns of one chat for a seed: the first is cold, and a second one is its next turn.
    turns: Callable[[int], list[Chat]]
    repeats: int
    streams: tuple[bool, ...] = (False, True)


def _recite(reply: str) -> str:
    """The scripted worker answers this question with `reply`, in any API."""
    return f"Recite {reply.encode().hex()}"


def _agent(rounds: int) -> Callable[[int], list[Chat]]:
    question = _recite("Hm.</think>Done.")
    return lambda seed: [agent_chat(seed, rounds + more, question) for more in (0, 1)]


def _one_message(seed: int) -> list[Chat]:
    text = excerpt(Random(seed), 500_000 * _CHARACTERS_PER_TOKEN)
    return [chat._replace(task=text) for chat in _agent(0)(seed)]


def _long_reply(form: str) -> Callable[[int], list[Chat]]:
    def turns(seed: int) -> list[Chat]:
        text = excerpt(Random(seed), _REPLY_CHARACTERS)
        return [agent_chat(seed, 0, _recite(form.format(text)))]

    return turns


CASES = {
    "1k tokens": _Case(_agent(1), repeats=15),
    "500k tokens in 500 rounds": _Case(_agent(500), repeats=2),
    "500k tokens in one message": _Case(_one_message, repeats=2, streams=(True,)),
    "a reply of 500 tokens": _Case(_long_reply("Hm.</think>{}"), repeats=2),
    "an argument of 500 tokens": _Case(_long_reply(_CALL), repeats=2),
}


def measure() -> Iterator[Figure]:
    with temporary_image(STACK) as image:
        model = write_model(image.folder / "model", TINY_V4)
        for back_end, variables in (("tokenizers", {}), ("fastokens", serving_with_fastokens())):
            with (
                serve(image, model, FLAGS, **FORK, **variables) as stock,
                serve(image, model, FLAGS, **FORK, **variables, **OVERLAY_ON) as patched,
            ):
                for name in CASES:
                    yield from compare(stock, patched, back_end, name)


def compare(stock: Server, patched: Server, back_end: str, name: str) -> Iterator[Figure]:
    case = CASES[name]
    for path, stream in product(BODY_BY_PATH, case.streams):
        theirs, ours = [], []
        # The servers take turns, so that other work on the machine slows both alike.
        for seed in islice(_SEEDS, case.repeats):
            options = {"model": "v4", "stream": stream}
            bodies = [BODY_BY_PATH[path](chat) | options for chat in case.turns(seed)]
            theirs.append([cpu_seconds(stock, body, path) for body in bodies])
            ours.append([cpu_seconds(patched, body, path) for body in bodies])
        for (turn, target), base, own in zip(
            _TARGETS.items(), _medians(theirs), _medians(ours), strict=False
        ):
            what = (back_end, name, path, "streamed" if stream else "whole", turn)
            basis = f"{own * 1e3:.1f} ms against {base * 1e3:.1f} ms"
            yield Figure(", ".join(what), own / base, "x", target, basis)


def _medians(runs: list[list[float]]) -> list[float]:
    """Each turn's median. Of two runs it is the lower, since one may hold a garbage collection."""
    return [median_low(turn) for turn in zip(*runs, strict=True)]

"""Streams of requests. A reply is decided in advance, so that the next turn can build on it."""

from dataclasses import dataclass, replace

import numpy as np

from dsv4_patch.chat.protocol import THINK_CLOSE_ID
from dsv4_twin.checkpoint import CONFIG

# The tokens in a C128 block, at the largest block size.
_C128_BLOCK = 16384


@dataclass(frozen=True)
class PlannedRequest:
    """A request that the soak will send, with the reply that it must get."""

    # The prompt, then the reply.
    tokens: np.ndarray
    prompt_length: int
    priority: int = 0
    # The request is aborted this many steps after it is sent.
    aborted_after: int | None = None
    # The request is sent only when the engine is idle.
    waits: bool = False
    # The request is sent only when the request with this number has ended.
    follows: int = -1
    # Its `cache_salt`. 0 means none.
    salt: int = 0
    # The prefix cache is reset before it is sent.
    resets: bool = False
    # The KV pool loses all that it holds before the request is sent.
    empties_pool: bool = False
    # `prefill` or `decode`, if a proxy sends it to that half of a disaggregated pair.
    half: str | None = None


def _text(rng, length):
    return rng.integers(2, CONFIG["vocab_size"], length)


def _ask(rng, prefix, more, reply, **options):
    tokens = np.concatenate((prefix, _text(rng, more + reply))).astype(np.int64)
    return PlannedRequest(tokens, len(prefix) + more, **options)


def alike(rng, limit, count, prompt, reply):
    for _ in range(count):
        yield _ask(rng, [], prompt, reply)


def to_the_limit(rng, limit, count):
    for _ in range(count):
        room = int(rng.integers(1, 40))
        yield _ask(rng, [], limit - room, room)


def decodes_near_the_limit(rng, limit, rooms):
    """Sends a decode node prompts with `rooms` tokens left: beside a long reply, and then alone.

    This needs two clients.
    """
    yield _ask(rng, [], limit - 200, 200, half="decode")
    for waits in (False, True):
        for room in rooms:
            yield _ask(rng, [], limit - room, room, half="decode", waits=waits)


def retry_beside_a_decode(rng, limit, room):
    """Sends a prompt near the limit again, while another request decodes. Needs two clients."""
    prompt = _ask(rng, [], limit - room, room)
    yield from (prompt, _ask(rng, [], 10, 300, waits=True), _ask(rng, [], 10, 5), prompt)


def short_decodes(rng, limit):
    for reply in range(1, 6):
        yield _ask(rng, [], 200, reply, half="decode")


def repeated_prefills(rng, limit, lengths):
    """Sends a prefill node each prompt twice. It drops the last token, which is the reply."""
    for length in lengths:
        yield from [_ask(rng, [], length - 1, 1, half="prefill", waits=True)] * 2


def two_conversations(rng, limit):
    """Two long conversations share a system prompt, and take turns."""
    system = _text(rng, 2000)
    first, second = (_ask(rng, system, 38_000, 8, waits=True) for _ in range(2))
    yield from (first, second)
    yield from (_ask(rng, each.tokens, 300, 8, waits=True) for each in (first, second))


def shortened_hit(rng, limit):
    """Causes a hit that is shorter in the window's group than in the compressed groups.

    This needs two clients and a drafter. With a drafter, a hit needs the window to be cached for
    one block past its end. The first request never gets that far, and still holds its compressed
    blocks when the last request hits them.
    """
    first = _ask(rng, [], 2 * _C128_BLOCK + 5, 100)
    yield from (first, _ask(rng, [], 9000, 1))
    yield _ask(rng, first.tokens[: first.prompt_length], 500, 1)


def agents(rng, limit, chats=8, turns=30, system=3000, new=700, reply=300):
    """Agents share a system prompt, take turns, and send their whole history each time."""
    histories = [_text(rng, system)] * chats
    for turn in range(chats * turns):
        ask = _ask(rng, histories[turn % chats], new, reply, follows=turn - chats)
        histories[turn % chats] = ask.tokens
        yield ask


def follow_ups(rng, limit, first, asks):
    """Sends a request and its follow-ups, one at a time.

    Each of `asks` is: the tokens kept from the first request, the tokens added, and options.
    """
    yield (opening := _ask(rng, [], *first, waits=True))
    for kept, more, options in asks:
        yield _ask(rng, opening.tokens[:kept], more, 2, waits=True, **options)


def rewritten_call(rng, limit, prompt, reasoning, call, others, thinks=True):
    """A client sends a reply back with a rewritten call, after `others` long prompts."""
    first = _ask(rng, [], prompt, reasoning + call, waits=True)
    if thinks:
        first.tokens[prompt + reasoning - 1] = THINK_CLOSE_ID
    yield first
    yield from (_ask(rng, [], 9000, 1, waits=True) for _ in range(others))
    yield _ask(rng, first.tokens[: prompt + reasoning + 10], call, 2, waits=True)


def through_a_proxy(rng, limit, half, traffic, **arguments):
    """Sends other traffic to one half of a prefill/decode pair. One request in ten comes direct."""
    for number, ask in enumerate(globals()[traffic](rng, limit, **arguments)):
        if number % 10 == 9 or ask.prompt_length < 2:
            yield ask
        elif half == "prefill":
            prompt = ask.tokens[: ask.prompt_length]
            yield replace(ask, half=half, tokens=prompt, prompt_length=len(prompt) - 1)
        else:
            yield replace(ask, half=half)


def recorded(rng, limit, requests):
    """Sends a trace's requests, one at a time. Each is its parts and its prompt's length.

    A part is a seed and a length. Parts with one seed begin with the same tokens.
    """
    for parts, prompt_length in requests:
        texts = [_text(np.random.default_rng(seed), length) for seed, length in parts]
        yield PlannedRequest(np.concatenate(texts), prompt_length, waits=True)


def returning_chats(rng, limit, count, chats):
    """Chats of a few C128 blocks come back in any order. Some fork, retry or are aborted."""
    histories = [_text(rng, 3000)] * chats
    for _ in range(count):
        chat = rng.integers(chats)
        history, more = histories[chat], rng.choice([1, 300, 2000, 5000])
        if len(history) > 20_000 or rng.random() < 0.2:
            # Most end within a few tokens of where a block ends.
            end = rng.integers(len(history) // 4096 + 1) * 4096 + rng.choice([-2, -1, 0, 1, 130])
            history, more = history[: max(0, end)], rng.choice([1, 300])
        aborted_after = int(rng.integers(4)) if rng.random() < 0.15 else None
        ask = _ask(rng, history, int(more), rng.choice([1, 3, 30]), aborted_after=aborted_after)
        histories[chat] = ask.tokens
        yield ask


def triplets(rng, limit, count):
    """Sends three prompts at a time that differ only near their end, and share earlier ones."""
    shared = []
    for _ in range(count):
        shared = _ask(rng, shared[: rng.integers(len(shared) + 1)], rng.integers(900), 0).tokens
        yield from (_ask(rng, shared, 1 + each, 3, waits=not each) for each in range(3))


def mixed(rng, limit, count):
    """Short chats and long agents, with shared system prompts, retries and forks."""
    systems = [_text(rng, length) for length in (0, 200, 3000, _C128_BLOCK + 300)]
    histories = []
    for _ in range(count):
        kind = rng.choice(list(_MIX), p=list(_MIX.values()))
        reply, more = int(rng.choice([1, 3, 8, 20, 140], p=[0.1, 0.3, 0.4, 0.17, 0.03])), 1
        prefix = systems[rng.integers(len(systems) - (kind == "short"))]
        if kind == "short":
            more = int(rng.integers(1, 600))
        elif kind == "long" or not histories:
            more = int(rng.integers(1, 2 * _C128_BLOCK))
        elif kind == "next turn":
            prefix, more = histories.pop(rng.integers(len(histories))), int(rng.integers(1, 900))
        elif kind == "fork":
            # Most end within a few tokens of a boundary, where the edge cases are.
            prefix = histories[rng.integers(len(histories))]
            boundary = rng.integers(len(prefix) // 4096 + 1) * 4096
            prefix = prefix[: max(0, boundary + rng.choice([-9, -2, -1, 0, 1, 127, 128, 700]))]
        else:
            prefix = histories[rng.integers(len(histories))]
            more = max(1, limit - len(prefix) - reply)
        prefix = prefix[: limit - reply - 1]
        ask = _ask(
            rng,
            prefix,
            min(more, limit - reply - len(prefix)),
            reply,
            priority=int(rng.integers(3)),
            aborted_after=int(rng.integers(12)) if rng.random() < 0.08 else None,
        )
        if kind in ("long", "next turn"):
            histories = [*histories[-5:], ask.tokens]
        yield ask


_MIX = {"short": 0.8, "long": 0.04, "next turn": 0.08, "fork": 0.07, "to the limit": 0.01}

"""Traffic that keeps a server's prefix cache busy while a check runs."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from threading import Event

from dsv4_patch.tools.smoke.client import Client

# Ordinary tokens in V4's vocabulary, and in the tests' tiny one.
TOKENS = range(3, 500)
_CLIENTS = 6
_MOST_NEW_TOKENS = 600
_LONGEST_REPLY = 24


@contextmanager
def under_load(client: Client, prefixes: Sequence[list[int]], salt: str) -> Iterator[None]:
    """Meanwhile, other requests fork from these prefixes, and prefill, decode and end.

    So the check's hits share their steps with other copies, read blocks that others are using, and
    are given blocks that others have just freed. A request that fails raises its error at the end.
    """
    is_done = Event()

    def keep_sending() -> None:
        rng = Random()
        while not is_done.is_set():
            prefix = rng.choice(prefixes)
            kept = rng.choice((0, rng.randrange(len(prefix)), len(prefix), len(prefix)))
            reply = rng.randint(1, _LONGEST_REPLY)
            room = (client.context_limit or 1 << 20) - kept - reply
            new = rng.choices(TOKENS, k=rng.randint(1, min(room, _MOST_NEW_TOKENS)))
            body = {
                "model": client.model,
                "prompt": prefix[:kept] + new,
                "cache_salt": salt,
                "max_tokens": reply,
                "temperature": 0,
                "ignore_eos": True,
            }
            client.send("/v1/completions", body, client.timeout)

    with ThreadPoolExecutor(_CLIENTS) as pool:
        senders = [pool.submit(keep_sending) for _ in range(_CLIENTS)]
        try:
            yield
        finally:
            is_done.set()
    for sender in senders:
        sender.result()

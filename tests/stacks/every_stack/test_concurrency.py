"""Many streams at once, of which some are dropped half-way."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx

from dsv4_twin.rehearsed import block, invoke, recite
from support.api import CHAT
from support.cases import tool, user

STREAMS = 64
WRITE = tool("write", text="string")["function"]
# For each API: its fields, and where an event keeps its piece of the reasoning or of the arguments.
APIS = {
    CHAT: (
        lambda said: {
            "messages": [user(said)],
            "tools": [{"type": "function", "function": WRITE}],
            "thinking": True,
        },
        r'"(?:reasoning|arguments)":("(?:[^"\\]|\\.)*")',
    ),
    "/v1/messages": (
        lambda said: {
            "messages": [user(said)],
            "max_tokens": 2000,
            "tools": [{"name": "write", "input_schema": WRITE["parameters"]}],
            "thinking": {"type": "adaptive"},
        },
        r'"(?:thinking|partial_json)":("(?:[^"\\]|\\.)*")',
    ),
    "/v1/responses": (
        lambda said: {"input": said, "tools": [{"type": "function", **WRITE}], "thinking": True},
        r'"delta":("(?:[^"\\]|\\.)*")',
    ),
}


def test_no_stream_gets_anothers_reply_and_a_dropped_one_leaves_nothing_behind(production):
    rng = Random(0)
    drop_after = [rng.choice([None, rng.randrange(30)]) for _ in range(STREAMS)]
    direct = httpx.Client(base_url=production.url, timeout=120, trust_env=False)

    def run(number):
        path, (fields, pattern) = list(APIS.items())[number % len(APIS)]
        words = f"w{number} " * 20
        body = fields(recite(f"{words}</think>{block(invoke('write', text=words))}"))
        heard = ""
        with direct.stream(
            "POST", path, json=body | {"model": production.model, "stream": True}
        ) as reply:
            for count, line in enumerate(reply.iter_lines()):
                if count == drop_after[number]:
                    break
                heard += "".join(map(json.loads, re.findall(pattern, line)))
        expected = words + json.dumps({"text": words})
        assert heard == (expected if drop_after[number] is None else expected[: len(heard)])

    with direct, ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(run, range(STREAMS)))

    deadline = time.monotonic() + 60
    while (left := leftovers(production)) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert left == {}


def leftovers(server):
    """What the API server still holds of any request, by the census of dsv4_twin."""
    return server.get("/census").json()

"""Serves a chat from a recipe's prefill and decode nodes, or from an engine with a KV pool.

The arguments are `pair CONNECTOR PREFILL DECODE on|off`, or `pool`.
"""

from contextlib import contextmanager

from devkit.server import free_port
from devkit.twin import random_prompts
from support.real_mooncake import (
    TO_PREFILL,
    Script,
    connector_flags,
    eventually,
    metric,
    reset_prefix_cache,
)
from support.recipes import POOLED, recipes_of
from support.twin import twin_starter
from support.twin_traffic import serving

script = Script()
LONG_CHATS = ("--max-model-len", "4864", "--max-num-batched-tokens", "256")
MORE = random_prompts(70, 90)


@contextmanager
def node(recipe, has_cache, connector, **variables):
    settings = (f"{name}={value}" for name, value in (script.variables | variables).items())
    flags = (*recipe.more_flags, *LONG_CHATS, *connector)
    recipe = recipe._replace(more_flags=flags, variables=(*recipe.variables, *settings))
    twin = twin_starter(script.image, lambda *_: script.model)
    with serving(twin, script.release, recipe, has_cache) as server:
        yield server


def counted(server, name, action):
    before = metric(server, name)
    return action(), int(metric(server, name) - before)


def served(server, prompt, **options):
    """Returns the chat with its reply, and what the test needs to know of the turn."""
    run, loaded = counted(
        server, "external_prefix_cache_hits_total", lambda: server.generate([prompt], 9, **options)
    )
    return run.tokens[0], {"run": str(run.folder), "hit": run.hit_tokens, "loaded": loaded}


def pair(connector, prefill_name, decode_name, cache):
    recipes = recipes_of(script.release)
    halves = {"prefill": recipes[prefill_name], "decode": recipes[decode_name]}
    sizes = {
        half: {f"{kind}_size": 1 + (kind in each.parallel) for kind in ("dp", "tp", "pcp")}
        for half, each in halves.items()
    }

    def half(name, first_port):
        flags = connector_flags(connector, halves[name].role, sizes, kv_port=first_port)
        return node(halves[name], cache == "on", flags)

    # A C128 block of 128 entries would need a chat that is too long for the twin.
    (chat,) = random_prompts(4300 if halves["decode"].block_size == 32 else 300)
    turns = []
    with half("prefill", 20_000) as prefill, half("decode", 20_100) as decode:
        for number, more in enumerate(([], *MORE)):
            chat, name = chat + more, f"turn-{number}"
            reply, hit = counted(
                prefill,
                "prefix_cache_hits_total",
                lambda chat=chat, name=name: prefill.complete(
                    [chat], 1, request_id=name, kv_transfer_params=TO_PREFILL
                ),
            )
            options = {"request_id": name, "kv_transfer_params": reply["kv_transfer_params"]}
            if number == len(MORE):
                options["vllm_xargs"] = {"preempt_after": 2}
            chat, turn = served(decode, chat, **options)
            turns.append(turn | {"prefill hit": hit})
    return turns


def pool():
    extra = {"backend": "mooncake", "lookup_rpc_port": str(free_port())}
    flags = connector_flags("AscendStoreConnector", "kv_both", extra)
    (prompt,) = random_prompts(4300)
    with script.master() as variables, node(POOLED, True, flags, **variables) as server:
        chat, _ = served(server, prompt)
        turns = []

        def comes_back():
            """The pool saves in the background."""
            reset_prefix_cache(server)
            turns[:] = [served(server, chat + MORE[0])]
            return turns[0][1]["loaded"]

        eventually(comes_back)
        turns.append(served(server, turns[0][0] + MORE[1]))
    return [turn for _, turn in turns]


scenario, *arguments = script.arguments
script.report({"pair": pair, "pool": pool}[scenario](*arguments))

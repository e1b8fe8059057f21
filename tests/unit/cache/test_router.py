"""The router, alone and as several API servers that share a file."""

import os
import subprocess
import sys
import tracemalloc
from collections import Counter
from random import Random

import pytest

from devkit.cache import REPO
from dsv4_patch.cache.prefix_keys import PrefixKeys
from dsv4_patch.cache.router import Router
from dsv4_patch.cache.shared_file import new_file, offered_to_children, open_offered


def text(rng, length):
    return rng.choices(range(129_280), k=length)


def keys_of(tokens, step=128, scope=()):
    keys = PrefixKeys(step, scope)
    keys.extend(tokens)
    return keys


def send(router, name, prompt, reply=None, **options):
    """Without a reply, the request stays in flight."""
    keys = keys_of(prompt, **options)
    router.begin(name, engine := router.choose(keys), keys)
    if reply is not None:
        router.add_output(name, reply)
        router.finish(name)
    return engine


@pytest.fixture
def file():
    descriptor = new_file()
    yield descriptor
    os.close(descriptor)


@pytest.mark.parametrize("seed", range(12))
def test_keys_name_exactly_the_shared_prefix_however_the_tokens_come(seed):
    rng = Random(seed)
    step, tokens = rng.choice((16, 48, 128, 4096)), text(rng, rng.randrange(1, 70_000))
    whole, pieces, start = keys_of(tokens, step), PrefixKeys(step), 0
    while start < len(tokens):
        pieces.extend(tokens[start : (start := start + rng.choice((0, 1, 127, 5000)))])
    assert (pieces.lengths, pieces.length) == (whole.lengths, len(tokens))
    assert all(length % step == 0 for length in whole.lengths.values())
    assert len(tokens) - max(whole.lengths.values(), default=0) < max(step, 144, len(tokens) / 16)
    cut = rng.randrange(len(tokens))
    edited = keys_of([*tokens[:cut], -1, *tokens[cut:]], step)
    shared = [length for key, length in whole.lengths.items() if key in edited.lengths]
    assert [each for each in whole.lengths.values() if each <= cut] == [
        each for each in shared if each <= cut
    ]
    # Far into a prompt, the first token that is read after the edit shows it.
    assert max(shared, default=0) <= cut + 15 * (cut > 16384)


def test_scopes_share_no_key():
    tokens = text(Random(0), 2000)
    scopes = [(None, None), ("a", None), (None, "a"), ("None", None), ("", None), ("\ud800", None)]
    keys = [key for scope in scopes for key in keys_of(tokens, scope=scope).lengths]
    assert len(set(keys)) == len(keys) == 15 * len(scopes)


@pytest.mark.parametrize("seed", range(8))
def test_chats_stay_on_one_engine_through_any_api_server_and_spread_evenly(file, seed):
    rng = Random(seed)
    engines, servers = rng.choice((2, 3, 8)), rng.randint(1, 4)
    routers = [Router(engines, file, each, servers) for each in range(servers)]
    histories, homes = [[] for _ in range(3 * engines)], {}
    for turn in range(5):
        for chat in rng.sample(range(len(histories)), len(histories)):
            # At first only the reply is long enough to hit.
            prompt, reply = histories[chat] + text(rng, rng.randint(1, 99)), text(rng, 200)
            engine = send(rng.choice(routers), f"{chat}-{turn}", prompt, reply)
            assert homes.setdefault(chat, engine) == engine
            histories[chat] = prompt + reply
    assert set(Counter(homes.values()).values()) == {3}


@pytest.mark.parametrize("shared", [0, 3000, 30_000, 200_000])
def test_a_shared_prompt_does_not_pile_up_on_an_engine(file, shared):
    rng, routers = Random(0), [Router(4, file, each, 2) for each in range(2)]
    system = text(rng, shared)
    for turn in range(100):
        send(routers[turn % 2], "warm", system[:3000] + text(rng, 20), [1])
    loads = Counter(send(routers[n % 2], str(n), system + text(rng, 20)) for n in range(64))
    assert (len(loads), max(loads.values()) <= 18) == (4, True), loads


def test_a_long_chat_waits_for_a_busy_engine_and_a_short_one_moves():
    rng, router = Random(0), Router(2)
    long, short = text(rng, 100_000), text(rng, 1000)
    for name, prompt in enumerate([long, short] + [[1]] * 12):
        router.begin(str(name), 0, keys_of(prompt))
        router.add_output(str(name), [1])
    router.finish("0")
    router.finish("1")
    assert (send(router, "long", long), send(router, "short", short)) == (0, 1)


def test_a_new_prompt_avoids_a_long_prefill_until_its_first_token():
    router = Router(2)
    router.begin("short", 1, keys_of([1]))
    router.begin("long", 0, keys_of([2] * 500_000))
    router.begin("another", 1, keys_of([1]))
    assert router.choose(keys_of([3])) == 1
    router.add_output("long", [1])
    assert router.choose(keys_of([3])) == 0


def attracts(router, engine, prompt, **options):
    """Whether the prompt goes to the engine although that one is the busiest."""
    router.begin("busy", engine, keys_of([]))
    chosen = router.choose(keys_of(prompt, **options))
    router.finish("busy")
    return chosen == engine


def test_only_what_an_engine_can_hit_attracts(file):
    first, second = (Router(2, file, each, 2) for each in range(2))
    prompt = text(Random(0), 4000)
    engine = send(first, "a", prompt, [1], scope=["salt"])
    assert attracts(second, engine, prompt, scope=["salt"])
    assert not attracts(second, engine, prompt, scope=["pepper"])
    first.forget(1 - engine)
    assert attracts(second, engine, prompt, scope=["salt"])
    first.forget(engine)
    assert not attracts(second, engine, prompt, scope=["salt"])
    assert not attracts(second, send(first, "b", prompt, [1], step=4096), prompt, step=4096)


def test_an_engine_that_is_removed_and_added_again_is_empty_and_idle(file):
    router, prompt = Router(3, file), text(Random(0), 4000)
    router.begin("lost", 2, keys_of(prompt))
    router.resize(2)
    assert {send(router, str(each), prompt[each:]) for each in range(1, 5)} == {0, 1}
    router.resize(3)
    router.finish("lost")
    assert send(router, "new", [1]) == 2
    for each in range(1, 5):
        router.finish(str(each))
    assert router.choose(keys_of(prompt)) != 2


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_calls_leaves_no_load_behind(file, seed):
    rng, routers = Random(seed), [Router(3, file, each, 2) for each in range(2)]
    base = text(rng, 3000)
    for _ in range(300):
        router, name, act = rng.choice(routers), str(rng.randrange(9)), rng.random()
        if act < 0.4:
            send(router, name, base[: rng.randrange(3000)] + text(rng, rng.randrange(300)))
        elif act < 0.7:
            router.add_output(name, text(rng, rng.randrange(200)))
        elif act < 0.98:
            router.finish(name)
        else:
            router.forget(rng.randrange(3))
    for router in routers:
        for name in range(9):
            router.finish(str(name))
    for engine in routers[0]._engines:
        assert (engine.requests, engine.backlog) == (0, 0)
        assert not any(map(engine.users, keys_of(base).lengths))


def test_memory_is_bounded(file):
    router = Router(2, file)
    size = os.fstat(file).st_size
    tracemalloc.start()
    for number in range(1500):
        send(router, str(number), [number] * 300, [1, 2])
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert grown < 20_000
    assert os.fstat(file).st_size == size < 2.2 * 2**20


CHILD = """
from dsv4_patch.cache.prefix_keys import PrefixKeys
from dsv4_patch.cache.router import Router
from dsv4_patch.cache.shared_file import open_offered
keys = PrefixKeys(128, ["salt"])
keys.extend(range(1000))
router = Router(2, open_offered(), 1, 2)
router.begin("a", 1, keys)
router.finish("a")
"""


def test_a_launchers_children_share_its_file_and_nobody_elses():
    with offered_to_children():
        ours = Router(2, open_offered(), 0, 2)
        subprocess.run([sys.executable, "-c", CHILD], cwd=REPO, check=True)
    with offered_to_children():
        another_server = Router(2, open_offered(), 0, 2)
    assert attracts(ours, 1, range(1000), scope=["salt"])
    assert not attracts(another_server, 1, range(1000), scope=["salt"])
    with pytest.raises(OSError, match="offered no shared memory"):
        open_offered()

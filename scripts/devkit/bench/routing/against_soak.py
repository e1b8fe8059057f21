"""Checks the replay's caches against vllm's real scheduler, on a sample of a trace."""

from itertools import zip_longest

from devkit.bench.routing.caches import IndexedCache, StockCache
from devkit.bench.routing.policies import LeastLoaded
from devkit.bench.routing.replay import Replay, Setup
from devkit.bench.routing.traffic import Request, Traffic
from devkit.image import temporary_image
from devkit.server import OVERLAY_ON, PREFIX_CACHE
from devkit.soak import Soak, start_soak
from devkit.soak_plan import ASYNC, SIZES

RELEASE = "0.35.0rc1"
_CHATS, _TURNS = 8, 40
# Each token of a reply takes the soak a step.
_LONGEST_REPLY = 256
_GIB = 60
# The test config's rope table is short, and the soak never reads it.
_PATCHED = OVERLAY_ON | {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}


def sample_of(traffic: Traffic) -> Traffic:
    """Returns one chat, in which the trace's first chats that are long enough take turns."""
    by_length = sorted(traffic.chats, key=lambda chat: -min(len(chat), _TURNS))
    chats = by_length[: _CHATS * _TURNS if traffic.is_timed else _CHATS]
    in_turn = (each for turn in zip_longest(*(chat[:_TURNS] for chat in chats)) for each in turn)
    cut = (
        Request(each.text.cut(each.prompt_length + _LONGEST_REPLY), each.prompt_length, 0)
        for each in in_turn
        if each
    )
    return Traffic([list(cut)])


def compare_with_the_soak(sample: Traffic) -> dict[str, float]:
    ideal, result = sample.ideal(), {}
    with temporary_image(RELEASE) as image:
        for name, cache, block_size, variables in (
            ("stock", StockCache, 32, {"VLLM_ASCEND_DSV4_SKIP": "all"}),
            ("overlay", IndexedCache, 128, PREFIX_CACHE),
        ):
            with start_soak(image, **_PATCHED, **variables) as soak:
                result[name] = prefilled_in(soak, sample, block_size, _GIB) / ideal
            replayed = Replay(sample, Setup(1, LeastLoaded, cache, block_size, gib=_GIB)).run()
            result[f"{name}_replayed"] = replayed.computed / ideal
    return result | {"requests": len(sample.chats[0])}


def prefilled_in(soak: Soak, sample: Traffic, block_size: int, gib: float) -> int:
    (chat,) = sample.chats
    requests = [
        ([(label, end - start) for label, start, end in each.text.parts()], each.prompt_length)
        for each in chat
    ]
    longest = max(8192, *(each.text.length for each in chat))
    flags = (*SIZES, *ASYNC, "--block-size", str(block_size), "--max-model-len", str(longest + 1))
    arguments = {"requests": requests}
    report = soak.run(flags, "recorded", arguments=arguments, kv_gib=gib, checks_slots=False)
    assert not report.faults, report.faults
    return int(report.prefilled)

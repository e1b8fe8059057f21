"""Patched and stock servers exchange KV. The arguments are `pairs` or `pool`, and a connector."""

import time
from contextlib import contextmanager

from devkit.server import FORK, OVERLAY_ON, RC3_V4, free_port
from devkit.stacks import RECIPES
from devkit.twin import random_prompts, serve_on_twin
from support.real_mooncake import (
    TO_PREFILL,
    Script,
    connector_flags,
    eventually,
    metric,
    reset_prefix_cache,
)

script = Script()
SCENARIO, CONNECTOR = script.arguments

SKIPPED = {"patched": "", "stock": "all", "unchecked": "kv-agreement"}
FLAGS = (
    *("--max-model-len", "9000", "--max-num-seqs", "4", "--max-num-batched-tokens", "1024"),
    *("--enforce-eager", "--distributed-executor-backend", "mp"),
)
if int(RECIPES[script.release].vllm.split(".")[1]) >= 33:
    # For /inference/v1/generate, which needs no tokenizer to give logprobs.
    FLAGS += ("--enable-scale-out",)
VARIABLES = OVERLAY_ON | RC3_V4 | FORK | script.variables
# How long a prefill node keeps blocks that nobody asks for, by each release's name for it.
TIMEOUTS = ("VLLM_NIXL_ABORT_REQUEST_TIMEOUT", "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT")


@contextmanager
def node(kind, role, extra, flags=(), **variables):
    flags = (*FLAGS, *flags, *connector_flags(CONNECTOR, role, extra))
    variables |= VARIABLES | {"VLLM_ASCEND_DSV4_SKIP": SKIPPED[kind]}
    with serve_on_twin(script.image, script.model, flags, **variables) as server:
        yield server


def half(kind, role, timeout=None):
    sizes = {"dp_size": 1, "tp_size": 1}
    extra, variables = {"prefill": sizes, "decode": sizes}, {}
    if timeout:
        variables = dict.fromkeys(TIMEOUTS, str(timeout))
        extra["kv_lease_duration"] = timeout
    return node(kind, role, extra, ("--no-enable-prefix-caching",), **variables)


def generate(server, name, prompt, params=None, **options):
    """On 0.13.0rc3 both halves need the same request id."""
    sampling = {"max_tokens": 1, "temperature": 0, "ignore_eos": True} | options
    sampling |= {"detokenize": False, "extra_args": {"kv_transfer_params": params}}
    body = {"request_id": name, "token_ids": prompt, "sampling_params": sampling}
    return server._post("/inference/v1/generate", body | {"kv_transfer_params": params})


def usage_after_a_step(prefill):
    """An idle engine hears of a release, or sees a timeout, only when it next takes a step."""
    generate(prefill, f"nudge-{time.monotonic_ns()}", [5, 6, 7])
    return metric(prefill, "kv_cache_usage_perc")


def top_logprobs(reply):
    (token,) = reply["choices"][0]["logprobs"]["content"]
    return sorted(each["logprob"] for each in token["top_logprobs"])


def hand_over(name, prefill, decode):
    (prompt,) = random_prompts(700)
    # Stock 0.13.0rc3 never reads 0.
    idle = usage_after_a_step(prefill)
    handoff = generate(prefill, name, prompt, TO_PREFILL)["kv_transfer_params"]
    # On 0.13.0rc3 the first token is the prefill node's, and a decode node has no logprobs for it.
    options = {"max_tokens": 2} if "new_token_id" in handoff else {"logprobs": 5}
    before = metric(decode, "external_prefix_cache_hits_total")
    reply = generate(decode, name, prompt, handoff, **options)
    found = {"loaded": metric(decode, "external_prefix_cache_hits_total") > before}
    if "logprobs" in options:
        alone = generate(decode, f"{name}, alone", prompt, **options)
        both = zip(top_logprobs(reply), top_logprobs(alone), strict=True)
        found["error"] = max(abs(a - b) for a, b in both)
    found["freed"] = eventually(lambda: usage_after_a_step(prefill) <= idle)
    return found | {"failed": "Failed to transfer" in decode.server.log.read_text()}


def pairs():
    found = {}
    with half("patched", "kv_consumer") as decode:
        for kind in ("patched", "stock"):
            with half(kind, "kv_producer") as prefill:
                found[f"{kind} to patched"] = hand_over(kind, prefill, decode)
    with half("stock", "kv_consumer") as decode:
        for kind, timeout in (("patched", 6), ("unchecked", None)):
            with half(kind, "kv_producer", timeout) as prefill:
                found[f"{kind} to stock"] = hand_over(kind, prefill, decode)
    return found


def pool():
    def member(kind):
        extra = {"backend": "mooncake", "lookup_rpc_port": str(free_port())}
        flags = ("--block-size", "32")
        return node(kind, "kv_both", extra, flags, **members_variables)

    def reads(server, prompt):
        reset_prefix_cache(server)
        before = metric(server, "external_prefix_cache_hits_total")
        generate(server, f"read-{time.monotonic_ns()}", prompt)
        return metric(server, "external_prefix_cache_hits_total") > before

    stocks, patcheds, later = random_prompts(4200, 4300, 4400)
    with script.master() as members_variables, member("stock") as stock:
        found = {"stock reads its own": eventually(lambda: reads(stock, stocks))}
        with member("patched") as patched:
            found["patched reads stock's"] = reads(patched, stocks)
            found["patched reads its own"] = eventually(lambda: reads(patched, patcheds))
            found["stock reads patched's"] = reads(stock, patcheds)
        with member("unchecked") as unchecked:
            # A new prompt, as what was stored in the last member's memory has gone with it.
            eventually(lambda: reads(stock, later))
            found["unchecked reads stock's"] = reads(unchecked, later)
    return found


script.report({"pairs": pairs, "pool": pool}[SCENARIO]())

"""Drives vllm's own load-balancing client with the router on it. Only its sockets are left out."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, FinishReason
from vllm.v1.engine.core_client import DPLBAsyncMPClient

from dsv4_patch.cache.router import Router
from dsv4_patch.patches.parallel.prefix_routing import route

ENGINES = [rank.to_bytes(2, "little") for rank in (4, 5)]
PROMPT = list(range(1000))


class Client(DPLBAsyncMPClient):
    """Its ranks do not begin at 0, as with hybrid load balancing."""

    def __init__(self):
        self.core_engines, self.core_engine = list(ENGINES), ENGINES[0]
        self.client_count, self.client_index, self.eng_start_index = 1, 0, 0
        self.current_wave, self.engines_running = 0, True
        self.reqs_in_flight, self.streaming_reqs, self.engine_inflight = {}, set(), Counter()
        has_usage = (
            "kv_cache_usage" in DPLBAsyncMPClient.get_core_engine_for_request.__code__.co_varnames
        )
        self.lb_engines = [[0] * (2 + has_usage) for _ in ENGINES]
        self.resources, self.sent = SimpleNamespace(engine_dead=False), []
        self.result = True

    def _ensure_stats_update_task(self):
        pass

    _ensure_output_queue_task = _ensure_stats_update_task

    def _send_input(self, kind, request, engine):
        self.sent.append((kind.name, self.core_engines.index(engine)))
        return asyncio.sleep(0)

    async def _call_utility_async(self, method, *args, engine):
        return self.result

    async def send(self, name, prompt=PROMPT, **given):
        fields = EngineCoreRequest.__struct_fields__
        required = dict.fromkeys(fields[: -len(EngineCoreRequest.__struct_defaults__)])
        given |= {"request_id": name, "prompt_token_ids": prompt}
        request = EngineCoreRequest(**required | given | {"sampling_params": SamplingParams()})
        await self.add_request_async(request)
        assert request.data_parallel_rank == given.get("data_parallel_rank")
        return self.sent[-1][1]

    async def end(self, name, reply=(1,)):
        output = EngineCoreOutput(name, list(reply), finish_reason=FinishReason.STOP)
        outputs = EngineCoreOutputs(outputs=[output], finished_requests={name})
        await type(self).process_engine_outputs(self, outputs)

    async def ask(self, prompt=PROMPT, reply=(1,), **given):
        engine = await self.send("ask", prompt, **given)
        await self.end("ask", reply)
        return engine


async def with_the_prompt_on_a_busy_engine(is_routed=True):
    client = Client()
    if is_routed:
        route(client, 128)
    assert await client.ask(PROMPT[:100], PROMPT[100:], data_parallel_rank=1) == 1
    assert await client.send("busy", [7], data_parallel_rank=1) == 1
    client.lb_engines[1][1] = 99
    return client


async def stock_ignores_the_prompt():
    assert await (await with_the_prompt_on_a_busy_engine(is_routed=False)).ask() == 0


async def a_hit_attracts_unless_the_salt_the_adapter_or_the_client_says_otherwise():
    client = await with_the_prompt_on_a_busy_engine()
    assert await client.ask() == 1
    assert await client.ask(cache_salt="salt") == 0
    assert await client.ask(lora_request=LoRARequest("adapter", 1, "/adapter")) == 0
    assert await client.ask(None) == 0
    assert await client.ask(data_parallel_rank=0) == 0


async def vllm_keeps_its_books_and_aborts_reach_the_engine():
    client = await with_the_prompt_on_a_busy_engine()
    assert await client.send("hit") == 1
    assert client.reqs_in_flight == {"busy": ENGINES[1], "hit": ENGINES[1]}
    await client.abort_requests_async(["hit", "busy"])
    assert client.sent[-1] == ("ABORT", 1)
    await client.send("other", [8], data_parallel_rank=0)
    assert await client.ask([9]) == 1
    ended = EngineCoreOutputs(finished_requests={"hit", "busy", "other"})
    await type(client).process_engine_outputs(client, ended)
    assert (client.reqs_in_flight, +client.engine_inflight) == ({}, {})
    assert not client.dsv4_routing._router._in_flight


async def resets_are_followed():
    calls = [("reset_prefix_cache_async", (), True, 0), ("reset_prefix_cache_async", (), False, 1)]
    calls += [("sleep_async", (1,), None, 0), ("sleep_async", (0,), None, 1)]
    calls += [("release_kv_cache_memory_async", (), None, 0)]
    for pause in ("pause_scheduler_async", "pause_generation_async"):
        calls += [(pause, ("keep", True), None, 0), (pause, ("keep", False), None, 1)]
    for method, arguments, result, engine in calls:
        client = await with_the_prompt_on_a_busy_engine()
        client.result = result
        if hasattr(client, method):
            await getattr(client, method)(*arguments)
            assert await client.ask() == engine, (method, arguments)


async def scaling_is_followed():
    client = await with_the_prompt_on_a_busy_engine()
    await client.send("other", [8], data_parallel_rank=0)
    client.core_engines.append((6).to_bytes(2, "little"))
    assert await client.ask([9] * 500) == 2
    client.core_engines = client.core_engines[:2]
    assert await client.ask([9] * 500) < 2


async def a_bug_in_the_router_fails_no_request():
    for method in ("resize", "choose", "begin", "add_output", "finish", "forget"):
        client = await with_the_prompt_on_a_busy_engine()
        with mock.patch.object(Router, method, side_effect=ZeroDivisionError) as broken:
            await client.ask()
            await client.abort_requests_async(["gone"])
            await client.reset_prefix_cache_async()
            assert await client.ask() == 0
        assert (broken.call_count, set(client.reqs_in_flight)) == (1, {"busy"})


async def an_api_server_without_shared_memory_routes_alone():
    client = Client()
    client.client_count, client.client_index = 2, 1
    route(client, 128)
    assert await client.ask() == await client.ask() != await client.ask([9])


for check in (
    stock_ignores_the_prompt,
    a_hit_attracts_unless_the_salt_the_adapter_or_the_client_says_otherwise,
    vllm_keeps_its_books_and_aborts_reach_the_engine,
    resets_are_followed,
    scaling_is_followed,
    a_bug_in_the_router_fails_no_request,
    an_api_server_without_shared_memory_routes_alone,
):
    asyncio.run(check())

"""Random requests for each API: a sound one, with a few fields added, dropped or spoilt."""

import copy
import json

import httpx

from devkit.bench.bodies import CHAT, MESSAGES, RESPONSES, body, schema_with
from support import randomly
from support.api import events
from support.responses import EVERY_KIND

TOKENIZE, COUNT_TOKENS = "/tokenize", f"{MESSAGES}/count_tokens"
_TEXTS = (*randomly.WORDS, *randomly.MARKUP, "</tool_result>", "\0", "\u2028")
_JUNK = (
    *(None, True, False, 0, 1, 2, -1, 7, 0.5, -1.5, 2**31, 2**63, -(2**70), 10**400, 1e308),
    *(float("nan"), float("inf"), "", " ", "x", "1", "auto", "none", "\ud800", "é\udc00", "\0"),
    *([], [None], [[]], [1], [-1], ["x"], [""], ["\ud800"], [{}], [{"type": "x"}]),
    *({}, {"type": []}, {"type": "x"}, {"\ud800": 1}, {"a": "\ud800"}, {"a": float("inf")}),
    *({"1": 1}, {"a": {"b": [2**70]}}, json.loads("[" * 110 + "]" * 110)),
)
# The scripted worker has no logprobs, and a background response is not an answer yet.
_LEFT_OUT = {"logprobs", "prompt_logprobs", "logprob_token_ids", "use_beam_search", "background"}
_LIMITS = {"max_completion_tokens"}
# With one of these and no limit, it would speak until the context is full.
_MAY_NEVER_END = {
    *("response_format", "structured_outputs", "text", "output_config"),
    *("tool_choice", "ignore_eos"),
}
_IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
_THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": ""}
_OPTIONS = {
    CHAT: {
        "tool_choice": ["none", "required", {"type": "function", "function": {"name": "tool_0"}}],
        "reasoning_effort": ["none", "low", "max"],
        "thinking": [{"type": "enabled"}],
        "chat_template_kwargs": [{"thinking": True, "drop_thinking": False}],
        "stop": [["tide", "\n"]],
        "n": [2],
        "stream_options": [{"include_usage": True}],
        "structured_outputs": [{"choice": ["a", "b"]}, {"regex": "a+"}],
    },
    MESSAGES: {
        "tool_choice": [{"type": "any"}, {"type": "tool", "name": "tool_0"}],
        "thinking": [{"type": "enabled", "budget_tokens": 1024}, {"type": "adaptive"}],
        "system": ["Be brief.", [{"type": "text", "text": "Be brief."}]],
        "stop_sequences": [["tide"]],
        "metadata": [{"user_id": "a"}],
    },
    RESPONSES: {
        "tool_choice": [
            *("none", "required", {"type": "function", "name": "tool_0"}, {"type": "shell"}),
            {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "c"}]},
        ],
        "tools": [EVERY_KIND],
        "vllm_xargs": [{"tokens_per_step": 2}],
        "stop": [["tide"]],
        "reasoning": [{"effort": "high", "summary": "auto"}, {"effort": "none"}],
        "instructions": ["Be brief."],
        "metadata": [{"a": "b"}],
        "truncation": ["auto"],
        "include": [["reasoning.encrypted_content"]],
    },
}
_ENTRIES = {
    CHAT: [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": [_THOUGHT, {"type": "text", "text": "So."}]},
        {"role": "tool", "tool_call_id": "a", "content": [_IMAGE]},
    ],
    MESSAGES: [
        {"role": "system", "content": [{"type": "tool_removal", "tool": {"name": "tool_0"}}]},
        {"role": "assistant", "content": [_THOUGHT, {"type": "text", "text": "So."}]},
    ],
    RESPONSES: [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "status": "incomplete", "content": "So"},
        {"type": "custom_tool_call", "call_id": "a", "name": "patch", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "y"},
        {"type": "tool_search_output", "tools": [{"type": "function", "name": "late"}]},
        {"type": "item_reference", "id": "a"},
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "output": [{"stdout": "", "outcome": {"exit_code": 0}}]},
        {"type": "additional_tools", "role": "developer", "tools": EVERY_KIND},
        {"type": "agent_message", "author": "a", "content": [{"type": "input_text", "text": "x"}]},
    ],
}


def declared_fields(openapi, path):
    """Returns the fields that this release declares, so that new ones are tried too."""
    schema = openapi["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    names = [each["$ref"].rpartition("/")[2] for each in schema.get("anyOf", [schema])]
    found = {key for name in names for key in openapi["components"]["schemas"][name]["properties"]}
    return sorted(found - _LEFT_OUT)


def random_request(rng, path, model, fields):
    api = {TOKENIZE: CHAT, COUNT_TOKENS: MESSAGES}.get(path, path)
    request = body(
        api,
        said=randomly.text(rng, _TEXTS),
        schemas=[schema_with(2), randomly.json_object(rng, _TEXTS)][: rng.randint(0, 2)],
        rounds=rng.randint(0, 2),
        arguments=rng.choice((json.dumps(randomly.json_object(rng, _TEXTS)), '{"a": "\\ud83d"}')),
        answer_schema=schema_with(1) if rng.random() < 0.1 else None,
    )
    request["input" if api == RESPONSES else "messages"] += rng.sample(
        _ENTRIES[api], rng.choice((0, 0, 1, 2))
    )
    for name in rng.sample(sorted(_OPTIONS[api]), rng.randint(0, 2)):
        request[name] = rng.choice(_OPTIONS[api][name])
    request |= {"model": model, "stream": rng.random() < 0.5}
    limit = "max_output_tokens" if api == RESPONSES else "max_tokens"
    request[limit] = rng.randint(1, 12)
    request = json.loads(json.dumps(request))
    for _ in range(rng.choice((0, 1, 1, 1, 2))):
        _spoil(rng, request, fields)
    if any(request.get(name, 99) not in range(13) for name in {limit, *_LIMITS & request.keys()}):
        request = {name: value for name, value in request.items() if name not in _MAY_NEVER_END}
    return request


def _spoil(rng, request, fields):
    junk = copy.deepcopy(rng.choice(_JUNK))
    holder, key = rng.choice(list(_places(request)))
    chance = rng.random()
    if chance < 0.45:
        request[rng.choice(fields)] = junk
    elif chance < 0.85:
        holder[key] = junk
    else:
        del holder[key]


def _places(value, depth=10):
    if isinstance(value, dict | list) and depth:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key], depth - 1)


def fault_in(response, path):
    """What is wrong with an answer to any request at all, or None."""
    if response.status_code >= 500:
        return f"{response.status_code}: {response.text[:300]}"
    if response.status_code >= 400:
        refusal = response.json()
        has_shape = path not in (MESSAGES, COUNT_TOKENS) or (
            refusal.get("type") == "error"
            and refusal["error"]["type"].endswith(("_error", "_too_large"))
        )
        return None if has_shape and refusal["error"]["message"] else f"misshapen: {refusal}"
    if "event-stream" not in response.headers["content-type"]:
        return (
            f"a 200 with an error: {response.text[:300]}" if response.json().get("error") else None
        )
    *before, last = events(response) or [""]
    if path == CHAT:
        # vllm checks a few fields against the prompt only once the stream has begun.
        codes = {json.loads(each).get("error", {}).get("code", 400) for each in before}
        has_ended = last == "[DONE]" and codes == {400}
    else:
        endings = ("message_stop", "response.completed", "response.incomplete")
        has_ended = json.loads(last or "{}").get("type") in endings
    return None if has_ended else f"a stream that ends in: {response.text[-400:]}"


def every_spoilt_field(path, model, fields):
    """A streamed request for each field with each wrong value."""
    sound = body(path, schemas=[{}]) | {"model": model, "stream": True}
    return (sound | {name: junk} for name in fields for junk in _JUNK)


def faults(server, path, make_requests):
    """`make_requests` takes the path, the model's name and the fields that the release declares."""
    openapi = server.get("/openapi.json").json()
    if path not in openapi["paths"]:
        return
    for request in make_requests(path, server.model, declared_fields(openapi, path)):
        try:
            fault = fault_in(server.post(path, request), path)
        except httpx.TransportError as error:
            fault = f"cut off: {error}"
        if fault:
            yield f"{fault} <- {json.dumps(request)}"

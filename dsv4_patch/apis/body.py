"""Parses a request's body, and limits the parts that vllm later handles on its event loop."""

import codecs
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dsv4_patch.apis import Json
from dsv4_patch.apis.grammar_size import check_grammar_size
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.json_reader import JsonReader, TooManyValues
from dsv4_patch.chat.options import MAX_CHOICES, check_shapes, leaves
from dsv4_patch.chat.prompt import blank_slices

MAX_BODY_BYTES = 64 << 20
MAX_TOOLS = 4096
MAX_TOOL_VALUES = 200_000
MAX_OPTION_VALUES = 20_000
# Phrases are stop strings and bad words. Each is tokenised, or is searched for after every token.
MAX_PHRASES = 1024
MAX_PHRASE_CHARACTERS = 1 << 16
MAX_BLANK_RUN = 1 << 22
# Each chunk of a stream repeats the request id.
MAX_ID_CHARACTERS = 4096

# We read these ourselves, in a thread.
_CONVERSATION = ("messages", "system", "input")
_PHRASES = ("stop", "stop_sequences", "bad_words")
_OUR_ITEM_TYPES = (None, "message", "reasoning", "function_call", "function_call_output")
_FORMATS = ("response_format", "structured_outputs", "text")
# Token ids, and a bias for each, cost far less than other values.
_HOLD_IDS = (
    "tokens",
    "token_ids",
    "prompt_token_ids",
    "allowed_token_ids",
    "kv_transfer_params",
    "sampling_params",
)
_BIASES_PER_VALUE = 8
_CHARACTERS_PER_VALUE = 256
# The limits on a prompt apply to these, and the limit on options does not.
_PROMPTS = ("prompt", "prompt_embeds", "instructions", "content_parts")
# In the render and derender endpoints, these hold a whole request or reply.
_PASSED_ON = (
    "chat_request",
    "completion_request",
    "parse_context",
    "features",
    "token_offsets",
    "generate_response",
    "generate_responses",
    "generate_chunk",
    "stream_state",
)


def read_body(chunks: Sequence[bytes]) -> Json:
    """Parses and checks a body, or raises RequestError.

    This takes linear time, and never holds the GIL for long.
    """
    encoding = json.detect_encoding(b"".join(chunk[:4] for chunk in chunks[:4]))
    reader = JsonReader()
    try:
        body = reader.read("".join(codecs.iterdecode(chunks, encoding, "surrogatepass")))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise RequestError("body", f"is not JSON: {error}") from None
    except TooManyValues as error:
        field = reader.member if reader.member in _CONVERSATION else "body"
        raise RequestError(field, str(error)) from None
    except ValueError as error:
        raise RequestError("body", str(error)) from None
    request = Field(body)
    check_shapes(request)
    check_sizes(request)
    for name in _options(body):
        # vllm quotes options in its errors and replies, and cannot encode half a surrogate pair.
        for leaf in (Field(name), *leaves(request[name])):
            leaf.check_unicode()
    return dict(body)


def check_sizes(request: Field) -> None:
    """Raises RequestError if a part of the body is over its limit."""
    body = request.object()
    items = body["input"] if isinstance(body.get("input"), list) else ()
    adding = list(filter(adds_tools, items))
    tool_lists = [body.get("tools"), *(item["tools"] for item in adding)]
    if len(adding) + sum(map(_count_tools, tool_lists)) > MAX_TOOLS:
        request["tools"].refuse(f"must be at most {MAX_TOOLS:,}")
    if _count_values([body.get("tools"), *adding]) > MAX_TOOL_VALUES:
        request["tools"].refuse(f"must hold at most {MAX_TOOL_VALUES:,} JSON values in all")
    counted = [name for name in _options(body) if name not in (*_PROMPTS, *_PASSED_ON)]
    options = {name: _count_values(body[name], name in _HOLD_IDS) for name in counted}
    if isinstance(biases := body.get("logit_bias"), dict) and _all_of_type(
        biases.values(), int, float
    ):
        options["logit_bias"] //= _BIASES_PER_VALUE
    if sum(options.values()) > MAX_OPTION_VALUES:
        request[max(options, key=options.__getitem__)].refuse(
            f"with the other options, must hold at most {MAX_OPTION_VALUES:,} JSON values, "
            f"where {_CHARACTERS_PER_VALUE} characters count as one more"
        )
    for name in _PHRASES:
        phrases = _texts(body.get(name))
        if len(phrases) > MAX_PHRASES or sum(map(len, phrases)) > MAX_PHRASE_CHARACTERS:
            request[name].refuse(
                f"must be at most {MAX_PHRASES:,} strings, "
                f"of {MAX_PHRASE_CHARACTERS:,} characters in all"
            )
    for name in _FORMATS:
        if isinstance(body.get(name), dict):
            check_grammar_size(request[name])
    if sum(map(len, _texts(body.get("request_id")))) > MAX_ID_CHARACTERS:
        request["request_id"].refuse(f"must be at most {MAX_ID_CHARACTERS:,} characters")
    _check_batch(request["messages"])
    _check_raw_prompts(request["prompt"])


def adds_tools(item: Any) -> bool:
    """Whether a Responses input item adds tools, as the output of a tool search does."""
    return isinstance(item, Mapping) and "tools" in item and item.get("type") not in _OUR_ITEM_TYPES


def _options(body: Mapping[str, Any]) -> list[str]:
    return [name for name in body if name != "tools" and name not in _CONVERSATION]


def _check_batch(messages: Field) -> None:
    """Limits the batch endpoint's conversations, since pydantic validates all their messages."""
    batch = messages.value if isinstance(messages.value, list) else ()
    conversations = [each for each in batch if isinstance(each, list)]
    if len(conversations) > MAX_CHOICES or _count_values(conversations) > MAX_OPTION_VALUES:
        messages.refuse(
            f"must be at most {MAX_CHOICES:,} conversations, "
            f"of {MAX_OPTION_VALUES:,} JSON values in all"
        )


def _check_raw_prompts(prompt: Field) -> None:
    """Limits the prompts that vllm tokenises itself. The tokenizer panics on 10 million spaces."""
    if any(any(blank_slices(text, MAX_BLANK_RUN)) for text in _texts(prompt.value)):
        prompt.refuse(f"must not have {MAX_BLANK_RUN:,} white-space characters in a row")
    is_batch = isinstance(prompt.value, list) and not _all_of_type(prompt.value, int)
    if is_batch and len(prompt.value) > MAX_CHOICES:
        prompt.refuse(f"must be at most {MAX_CHOICES:,} prompts")


def _texts(value: Any) -> list[str]:
    return [each for each in (value if isinstance(value, list) else [value]) if type(each) is str]


def _count_tools(tools: Any) -> int:
    """Counts the tools, including those inside a namespace."""
    if not isinstance(tools, list):
        return 0
    return len(tools) + sum(_count_tools(each.get("tools")) for each in tools if type(each) is dict)


def _count_values(value: Any, may_be_ids: bool = False) -> int:
    if not isinstance(value, dict | list):
        return 1 + (len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 0)
    if may_be_ids and isinstance(value, list) and _all_of_type(value, int):
        return 1
    inside = value.values() if isinstance(value, dict) else value
    keys = sum(len(key) // _CHARACTERS_PER_VALUE for key in value) if type(value) is dict else 0
    return 1 + keys + sum(_count_values(each, may_be_ids) for each in inside)


def _all_of_type(values: Iterable[Any], *kinds: type) -> bool:
    return set(map(type, values)) <= set(kinds)

"""A field of the official SDKs is honoured, is harmless to leave out, or gets a 400."""

import pytest

from support.api import CHAT, message_of_400
from support.three_apis import MESSAGES, ending, put

HARMLESS = {
    CHAT: {
        "function_call": "none",
        "functions": [],
        "metadata": {"run": "7"},
        "modalities": ["text"],
        "prediction": {"type": "content", "content": "Hi"},
        "prompt_cache_key": "k",
        "prompt_cache_retention": "24h",
        "safety_identifier": "s",
        "service_tier": "flex",
        "store": True,
        "user": "u",
        "verbosity": "low",
        "web_search_options": None,
    },
    MESSAGES: {
        "cache_control": {"type": "ephemeral"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "diagnostics": {"previous_message_id": None},
        "inference_geo": "us",
        "mcp_servers": [],
        "metadata": {"user_id": "u"},
        "service_tier": "auto",
        "speed": "fast",
    },
}
REFUSED = [
    (CHAT, "audio", {"voice": "alloy", "format": "wav"}),
    (CHAT, "documents", [{"title": "Tides", "text": "At noon."}]),
    (CHAT, "function_call", {"name": "f"}),
    (CHAT, "functions", [{"name": "f", "parameters": {}}]),
    (CHAT, "guided_regex", "a+"),
    (CHAT, "modalities", ["text", "audio"]),
    (CHAT, "moderation", {"model": "m"}),
    (CHAT, "web_search_options", {}),
    (MESSAGES, "compaction", {"type": "summarize"}),
    (MESSAGES, "container", "container_1"),
    (MESSAGES, "context_management", {"edits": [{"type": "compact_20260112"}]}),
    (MESSAGES, "context_management", {"edits": [{"type": "clear_tool_uses_20250919"}]}),
    (MESSAGES, "guided_json", {"type": "object"}),
    (MESSAGES, "mcp_servers", [{"type": "url", "name": "tides", "url": "https://example.invalid"}]),
    (MESSAGES, "n", 2),
    (MESSAGES, "output_config", {"task_budget": {"type": "tokens", "total": 9000}}),
    (MESSAGES, "resumption", {"type": "enabled"}),
    (MESSAGES, "thread", {"type": "create"}),
]


@pytest.mark.parametrize("path", HARMLESS)
def test_labels_and_hints_are_accepted(synchronous, path):
    plain = ending(path, put(synchronous, path, "Hi"))
    assert ending(path, put(synchronous, path, "Hi", **HARMLESS[path])) == plain


@pytest.mark.parametrize(("path", "name", "value"), REFUSED, ids=[each[1] for each in REFUSED])
def test_what_the_server_cannot_do_is_refused_by_name(synchronous, path, name, value):
    refusal = put(synchronous, path, "Hi", stream=True, **{name: value})
    assert message_of_400(refusal).startswith(name)


def test_a_field_of_a_later_vllm_is_honoured_or_refused(synchronous):
    response = put(synchronous, CHAT, "Hi", return_prompt_text=True)
    if response.status_code == 200:
        assert "Hi" in response.json()["prompt_text"]
    else:
        assert message_of_400(response).startswith("return_prompt_text: this release")


def test_the_older_name_of_a_format_binds_the_answer(synchronous):
    output_format = {"type": "json_schema", "schema": {"const": 7}}
    reply = put(synchronous, MESSAGES, "Hi", output_format=output_format).json()
    assert reply["content"][0]["text"] == "7"

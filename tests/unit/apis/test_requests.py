import pytest

from dsv4_patch.apis.messages_request import as_chat_request
from dsv4_patch.apis.responses_request import read_responses_request
from dsv4_patch.chat import Revision, encode, read_request
from support.cases import user


def as_messages(*items):
    return read_responses_request({"input": items}).chat_body["messages"]


def listed(body):
    return [each["function"]["name"] for each in body["tools"]]


def test_a_tool_result_keeps_its_text_and_names_what_it_cannot_show():
    parts = [
        {"type": "text", "text": "t"},
        {"type": "image"},
        {"type": "tool_reference", "tool_name": "f"},
    ]
    blocks = [
        {"type": "tool_result", "tool_use_id": "a", "content": parts},
        {"type": "text", "text": "So?"},
    ]
    prompt = encode(read_request(as_chat_request({"messages": [user(blocks)]})), Revision.JULY)
    assert "<tool_result>t\n\n[Unsupported image]\n\nf</tool_result>\n\nSo?<" in prompt.text


def test_vllms_own_fields_are_passed_on():
    own = {"cache_salt": "s", "kv_transfer_params": {"do_remote_decode": True}, "top_k": 3}
    assert as_chat_request({"messages": [user("q")], **own}).items() >= own.items()


def test_new_reasoning_begins_a_new_turn():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
    said = {"role": "assistant", "content": "So."}
    turns = as_messages(thought, thought, said, thought, said)
    assert [(each["reasoning"], each["content"]) for each in turns] == [
        ("Hm.Hm.", "So."),
        ("Hm.", "So."),
    ]


@pytest.mark.parametrize(
    ("defaults", "body", "expected"),
    [
        ({"thinking": True}, {}, (True, "high")),
        ({"thinking": True}, {"reasoning_effort": "none"}, (False, "high")),
        ({"thinking": True}, {"chat_template_kwargs": {"enable_thinking": False}}, (False, "high")),
        ({"thinking": False}, {"reasoning_effort": "low"}, (True, "low")),
        ({"reasoning_effort": "max"}, {"thinking": True}, (True, "max")),
        ({"reasoning_effort": "none"}, {"thinking": True}, (True, "high")),
        ({"reasoning_effort": "none", "thinking": True}, {}, (False, "high")),
        ({}, {"reasoning_effort": "none", "thinking": {"type": "enabled"}}, (False, "high")),
    ],
)
def test_a_request_wins_over_the_servers_defaults(defaults, body, expected):
    conversation = read_request({"messages": [user("q")], **body}, defaults)
    assert (conversation.thinking, conversation.effort) == expected


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm.", "signature": "x"},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning_text", "text": "Hm."},
    ],
)
def test_a_thinking_part_is_its_turns_reasoning(part):
    hidden = {"type": "redacted_thinking", "data": "x"}
    said = {"role": "assistant", "content": [part, hidden, {"type": "text", "text": "So."}]}
    for messages in ([said], as_messages(said)):
        (read,) = read_request({"messages": messages}).messages
        assert (read.reasoning, read.content) == ("Hm.", "So.")

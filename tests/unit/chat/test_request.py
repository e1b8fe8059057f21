"""Malformed bodies."""

import copy

import pytest

from dsv4_patch.chat import ReplyParser, RequestError, Revision, encode, read_request
from dsv4_twin.rehearsed import block, invoke
from support.cases import assistant, past_call, result, tool, user

SOUND = {
    "messages": [
        {"role": "system", "content": "s", "tools": [tool("wind")], "response_format": {"a": 1}},
        user([{"type": "text", "text": "q"}]),
        assistant("r", past_call("a", "tide", port="Hull"), reasoning="why", wo_eos=False),
        {**result("a", "3"), "task": None},
    ],
    "tools": [tool("tide", port={"anyOf": [{"type": ["string"]}, {"$ref": "#/a", "enum": [1]}]})],
    "tool_choice": {"type": "function", "function": {"name": "tide"}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "reasoning_effort": "max",
    "thinking": {"type": "enabled"},
    "chat_template_kwargs": {"thinking": True, "drop_thinking": False, "reasoning_effort": "low"},
    "add_generation_prompt": True,
    "continue_final_message": False,
}
JUNK = (None, True, 0, 7, 1.5, "", "x", "\ud800", [], [None], [[]], ["x"], [{}], {}, {"type": []})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"messages": []}, "messages: must hold at least one"),
        ({"messages": "hi"}, "messages: must be a list"),
        ({"messages": [{"role": "robot"}]}, r"messages\[0\].role: must be one of system"),
        ({"messages": [user(None)]}, r"messages\[0\].content: is required"),
        ({"messages": [user("\ud800")]}, r"messages\[0\].content: has an unpaired surrogate"),
        ({"messages": [user([{"type": "txet"}])]}, r"messages\[0\].content\[0\].type: .*text"),
        ({"messages": [assistant("", {})]}, r"messages\[0\].tool_calls\[0\].function.name: is req"),
        ({"continue_final_message": True}, "continue_final_message: needs the last message"),
        ({"tools": [{"function": {"name": "a", "parameters": 1}}]}, r"tools\[0\].function.param"),
        ({"tool_choice": "required"}, "tool_choice: .* no tools"),
        ({"tool_choice": SOUND["tool_choice"]}, "tool_choice.function.name: is not one of"),
        ({"reasoning_effort": "huge"}, "reasoning_effort: must be one of none, .*max"),
        ({"chat_template_kwargs": {"thinking": "false"}}, "chat_template_kwargs.thinking: must"),
    ],
)
def test_the_error_names_the_field(change, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        read_request({"messages": [user("q")], **change})


def paths(value, path=()):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from paths(value[key], (*path, key))


def test_junk_in_any_field_is_either_served_or_refused_by_name(prompt_tokenizer):
    output = block(invoke("tide", port="1").replace(' string="true"', ""))
    outcomes = set()
    for *outer, last in paths(SOUND):
        for junk in JUNK:
            body = holder = copy.deepcopy(SOUND)
            for key in outer:
                holder = holder[key]
            holder[last] = junk
            try:
                prompt = encode(read_request(body), Revision.JULY)
            except RequestError as error:
                outcomes.add(error.field.partition(".")[0].partition("[")[0])
            else:
                assert prompt_tokenizer.token_ids(prompt)[0] == 0
                assert bool(ReplyParser.parse(prompt.reply, output).calls) == bool(
                    prompt.reply.tools
                )
    assert outcomes == set(SOUND)

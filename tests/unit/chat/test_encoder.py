"""The encoder against prompts that are written out in full. `short` abbreviates the markers."""

import pytest

from dsv4_patch.chat import RequestError, Revision, encode, protocol, read_request
from dsv4_patch.chat.prompt import Marker
from support.cases import assistant, past_call, result, tool, user

TIDE = tool("tide")
TIDE_LINE = (
    '{"name": "tide", "description": "", "parameters": {"type": "object", "properties": {}}}'
)
THINK = {"chat_template_kwargs": {"thinking": True}}
SHORT = {
    protocol.TOOLS_HEAD: "[tools ",
    protocol.TOOLS_TAIL: "]",
    TIDE_LINE: "tide",
    protocol.SCHEMA_FORMAT: "[schema]",
    protocol.JSON_OBJECT_FORMAT: "[json]",
    protocol.EFFORT_ABSOLUTE: "[absolute]",
    protocol.EFFORT_BEYOND: "[beyond]",
    protocol.BOS: "^",
    protocol.EOS: "$",
    protocol.USER: "U:",
    protocol.ASSISTANT: " A:",
    protocol.DSML: "",
}


def prompt(*messages, revision=Revision.PREVIEW, **options):
    return encode(read_request({"messages": list(messages), **options}), revision)


def short(*messages, **options):
    text = prompt(*messages, **options).text
    for long, brief in SHORT.items():
        text = text.replace(long, brief)
    return text


def system(content, **fields):
    return {"role": "system", "content": content, **fields}


def test_leading_system_messages_are_joined_and_the_tools_come_last():
    found = short(system("a"), system("b"), user("q"), tools=[TIDE])
    assert found == "^a\n\nb\n\n[tools tide]U:q A:</think>"


def test_a_late_system_message_stays_in_its_place_as_a_reminder():
    earlier = short(user("q"), assistant("r"), add_generation_prompt=False)
    found = short(user("q"), assistant("r"), user("p"), system("s"))
    assert found == f"{earlier}U:p\n\n<system-reminder>\ns\n</system-reminder> A:</think>"


def test_a_developer_message_is_never_deleted():
    found = short({"role": "developer", "content": "d"}, user("q"), **THINK)
    assert found == "^U:dU:q A:<think>"


def test_every_assistant_turn_has_its_marker_and_a_new_turn_is_opened_last():
    assert short(assistant("a"), assistant("b")) == "^ A:</think>a$ A:</think>b$ A:</think>"


def test_calls_keep_their_order_and_results_follow_it():
    calls = (past_call("z", "tide"), past_call("a", "tide", port='<&"', days=[1, "潮"]))
    found = short(assistant("", *calls), result("a", "2nd"), user("and"), result("z", "1st"))
    assert found == (
        '^ A:</think>\n\n<tool_calls>\n<invoke name="tide">\n\n</invoke>\n<invoke name="tide">\n'
        '<parameter name="port" string="true"><&"</parameter>\n'
        '<parameter name="days" string="false">[1, "潮"]</parameter>\n</invoke>\n</tool_calls>$'
        "U:<tool_result>1st</tool_result>\n\nand\n\n<tool_result>2nd</tool_result> A:</think>"
    )


def test_a_tool_result_names_the_parts_that_the_model_cannot_read():
    parts = [{"type": "text", "text": "t"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert "<tool_result>t\n\n[Unsupported image_url]</tool_result>" in short(result("a", parts))


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({"tools": [TIDE]}, False),
        (THINK, False),
        ({**THINK, "tools": [TIDE]}, True),
        ({**THINK, "tools": [TIDE], "tool_choice": "required"}, True),
        ({**THINK, "tools": [TIDE], "tool_choice": "none"}, False),
        ({"chat_template_kwargs": {"thinking": True, "drop_thinking": False}}, True),
    ],
)
def test_past_reasoning(field, options, is_kept):
    found = short(user("q"), assistant("r", **{field: "why"}), user("p"), **options)
    assert (" A:<think>why</think>r$" if is_kept else " A:</think>r$") in found


def test_without_a_generation_prompt_the_last_answer_keeps_its_reasoning():
    turns = (user("q"), assistant("r", reasoning="1"), user("p"), assistant("s", reasoning="2"))
    found = short(*turns, add_generation_prompt=False, **THINK)
    assert found == "^U:q A:</think>r$U:p A:<think>2</think>s$"


@pytest.mark.parametrize(
    ("last", "options", "ending", "still_thinks"),
    [
        (assistant("So", prefix=True), {}, "</think>So", False),
        (assistant("So", wo_eos=True), THINK, "<think></think>So", False),
        (assistant("So"), {"continue_final_message": True}, "</think>So", False),
        (assistant(reasoning="Hm", prefix=True), THINK, "<think>Hm", True),
    ],
)
def test_an_answer_can_be_continued(last, options, ending, still_thinks):
    assert short(user("q"), last, **options) == f"^U:q A:{ending}"
    assert prompt(user("q"), last, **options).reply.thinking == still_thinks


def test_a_task_token_replaces_the_assistant_marker_and_its_answer_has_no_reasoning():
    title = {**user("q"), "task": "title"}
    assert short(title, **THINK) == "^U:q<｜title｜>"
    assert short(title, assistant("t"), user("p")) == "^U:q<｜title｜>t$U:p A:</think>"
    assert short({**user("q"), "task": "action"}, **THINK) == "^U:q A:<think><｜action｜>"
    assert not prompt(title, **THINK).reply.thinking


def test_without_a_grammar_the_prompt_opens_a_forced_call():
    named = {"type": "function", "function": {"name": "tide"}}
    assert short(user("q"), tools=[TIDE], tool_choice="required").endswith(
        "]U:q A:</think>\n\n<tool_calls>\n"
    )
    assert short(user("q"), tools=[TIDE], tool_choice=named, **THINK) == (
        '^\n\n[tools tide]U:q A:<think></think>\n\n<tool_calls>\n<invoke name="tide">\n'
    )


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("choice", ["required", {"function": {"name": "tide"}}])
def test_the_next_prompt_begins_with_the_one_that_forced_a_call(prompt_tokenizer, choice, thinking):
    options = {"tools": [TIDE, tool("other")], "thinking": thinking}
    forced = prompt_tokenizer.token_ids(prompt(user("q"), tool_choice=choice, **options))
    turn = [assistant("", past_call("a", "tide", port="Brest")), result("a", "high")]
    following = prompt_tokenizer.token_ids(prompt(user("q"), *turn, **options))
    assert following[: len(forced)] == forced


def test_a_response_format_is_written_into_the_prompt():
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}
    assert short(user("q"), response_format=schema).startswith('^\n\n[schema]{"type": "array"}U:')
    assert short(user("q"), response_format={"type": "json_object"}).startswith("^\n\n[json]U:")


def test_the_billing_header_is_removed():
    header = "x-anthropic-billing-header: cc_version=2.1; cch=9f3a1;"
    parts = [{"type": "text", "text": text} for text in (header, "s")]
    for content in (parts, f"{header}\ns", f"{header}s"):
        assert short(system(content), user("q")) == "^sU:q A:</think>"


@pytest.mark.parametrize(
    ("effort", "preview", "july"),
    [
        ("minimal", "", ""),
        ("low", "", ""),
        ("medium", "", "[absolute]"),
        ("high", "", "[absolute]"),
        ("xhigh", "", "[absolute]"),
        ("max", "[absolute]", "[beyond]"),
        ("ultra", "[absolute]", "[beyond]"),
    ],
)
def test_effort_implies_thinking_and_its_text_depends_on_the_revision(effort, preview, july):
    asked = {"reasoning_effort": effort}
    for options in (asked, {"chat_template_kwargs": asked}):
        for revision, text in ((Revision.PREVIEW, preview), (Revision.JULY, july)):
            assert short(user("q"), revision=revision, **options) == f"^{text}U:q A:<think>"


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({}, False),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"thinking": {"type": "enabled"}}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "max", "chat_template_kwargs": {"thinking": False}}, False),
        ({"reasoning_effort": "max", "thinking": {"type": "disabled"}}, False),
    ],
)
def test_which_fields_turn_thinking_on_and_off(options, thinks):
    assert short(user("q"), **options) == f"^U:q A:{'<think>' if thinks else '</think>'}"


def test_markers_typed_anywhere_stay_plain_tokens(tokenizer, prompt_tokenizer):
    added = {id_: token.content for id_, token in tokenizer.get_added_tokens_decoder().items()}

    def control_tokens(typed):
        described = tool(typed, **{typed: "string"})
        described["function"]["description"] = typed
        call = past_call("a", typed, **{typed: typed, "list": [typed]})
        written = prompt(
            system(typed),
            user(typed),
            assistant(typed, call, reasoning=typed),
            result("a", typed),
            system(typed),
            {"role": "latest_reminder", "content": typed},
            tools=[described],
            tool_choice={"type": "function", "function": {"name": typed}},
            response_format={"type": "json_schema", "json_schema": {"schema": {"title": typed}}},
            **THINK,
        )
        ids = prompt_tokenizer.token_ids(written)
        assert tokenizer.decode(ids, skip_special_tokens=False) == written.text
        found = [added[each] for each in ids if each in added]
        assert found == [piece for piece in written.pieces if isinstance(piece, Marker)]
        return found

    assert control_tokens("".join(added.values())) == control_tokens("harmless")


def test_ordinary_text_gets_the_ids_that_the_tokenizer_gives_the_whole(tokenizer, prompt_tokenizer):
    call = past_call("a", "tide", port="f(x)", days=1)
    written = prompt(user("潮汐?\n"), assistant("Well.", call), result("a", "3"), tools=[TIDE])
    assert prompt_tokenizer.token_ids(written) == tokenizer.encode(written.text).ids


def test_a_prompt_far_past_the_limit_is_refused_and_a_dense_one_within_it_is_not(prompt_tokenizer):
    with pytest.raises(RequestError, match=r"messages: hold more than 1000 tokens"):
        prompt_tokenizer.token_ids(prompt(user("tide " * 2_000_000)), limit=1000)
    dense = prompt(user(("=" * 64 + "\n") * 3000))
    ids = prompt_tokenizer.token_ids(dense)
    assert prompt_tokenizer.token_ids(dense, limit=len(ids)) == ids

"""The parser on known outputs."""

import json

import pytest

from dsv4_patch.chat import Reply, ReplyContext, ReplyParser
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.reply import Part
from dsv4_patch.chat.tools import read_tools
from dsv4_twin.rehearsed import BLOCK_OPENING, block, invoke
from support.cases import each_case, tool, typed

TOOLS = read_tools(Field([tool("tide", port="string", days="integer", tags="array")]))
CHAT = ReplyContext(tools=TOOLS)
THINKING = ReplyContext(thinking=True, tools=TOOLS)
HULL = invoke("tide", port="Hull")
DEEP = "[" * 300 + "]" * 300


def calls(reply):
    return [{"name": name, "arguments": json.loads(arguments)} for name, arguments in reply.calls]


def one_parameter(attributes, value):
    parameter = f"<｜DSML｜parameter {attributes}>{value}</｜DSML｜parameter>\n"
    text = block(f'<｜DSML｜invoke name="tide">\n{parameter}</｜DSML｜invoke>\n')
    (call,) = ReplyParser.parse(CHAT, text).calls
    return call.arguments


@each_case
def test_case(case):
    context = ReplyContext(case["thinking"], read_tools(Field(case["tools"])))
    reply = ReplyParser.parse(context, case["output"], truncated=case["finish"] == "length")
    found = {"reasoning": reply.reasoning, "content": reply.content, "tool_calls": calls(reply)}
    assert typed(found) == typed(case["expect"])


@pytest.mark.parametrize(
    ("attributes", "value", "arguments"),
    [
        ('name="days" string="true"', "3", '{"days": 3}'),
        ('name="days" string="true"', "[3]", '{"days": "[3]"}'),
        ('name="days" string="true"', "soon", '{"days": "soon"}'),
        ('name="other" string="true"', "3", '{"other": "3"}'),
        ('name="tags" string="false"', DEEP, f'{{"tags": "{DEEP}"}}'),
        ('name="port" string="false"', "3", '{"port": 3}'),
        ('name="port"', "3", '{"port": "3"}'),
        ('name="days"', " 3 ", '{"days": 3}'),
        ("name='days' string=no", "3", '{"days": 3}'),
        ('string="false" name="days"', "1.10", '{"days": 1.10}'),
        ('name="days" string="false"', "9" * 5000, f'{{"days": {"9" * 5000}}}'),
        ('name="days" string="false"', "NaN", '{"days": "NaN"}'),
        ('name="tags" string="false"', "('it\\'s', None,)", '{"tags": ["it\'s", null]}'),
        ('name="port" string="false"', "True", '{"port": "True"}'),
        ('name="a"b" string="true"', "", '{"a\\"b": ""}'),
        ('name="input" string="true"', '{"arguments": {"days": 1}}', '{"days": 1}'),
        ('name="input" string="true"', "no object", '{"input": "no object"}'),
    ],
    ids=lambda each: each[:30],
)
def test_a_value_takes_its_type_from_the_attribute_and_then_the_schema(
    attributes, value, arguments
):
    assert one_parameter(attributes, value) == arguments


def test_the_schema_is_followed_through_references_and_cycles():
    parameters = {
        "$defs": {"Zip": {"anyOf": [{"$ref": "#/$defs/Zip"}, {"type": "string"}]}},
        "allOf": [{"properties": {"zip": {"$ref": "#/$defs/Zip"}}}],
    }
    tools = read_tools(Field([{"function": {"name": "tide", "parameters": parameters}}]))
    text = block(invoke("tide", zip="12345").replace(' string="true"', ""))
    assert calls(ReplyParser.parse(ReplyContext(tools=tools), text))[0]["arguments"] == {
        "zip": "12345"
    }


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": ["array", "null"]}, [1]),
        ({"const": [1]}, [1]),
        ({"anyOf": [{"type": "array"}, {"type": "string"}]}, "[1]"),
        ({"anyOf": [{"type": "array"}, {"description": "or anything"}]}, "[1]"),
        ({"oneOf": [{"type": "array"}, {"$ref": "elsewhere.json"}]}, "[1]"),
    ],
)
def test_a_string_is_retyped_only_if_the_schema_allows_no_string(schema, value):
    context = ReplyContext(tools=read_tools(Field([tool("tide", at=schema)])))
    (call,) = calls(ReplyParser.parse(context, block(invoke("tide", at="[1]"))))
    assert call["arguments"] == {"at": value}


@pytest.mark.parametrize(
    "text",
    [
        block("<｜DSML｜invoke nam=tide>\n???</｜DSML｜invoke>\n"),
        block("<｜DSML｜invoke>\n</｜DSML｜invoke>\n"),
        block(HULL.replace('"tide"', '"nobody')),
        block(HULL.replace('name="port"', 'nam="port"')),
        block(invoke("tide", port='CLOSE = "</｜DSML｜parameter>"')),
        block(HULL).partition("ull")[0],
        block(HULL).partition("ort")[0],
        block(HULL).partition("ide")[0],
    ],
)
def test_a_call_that_cannot_be_read_comes_back_as_text_with_its_tags(text):
    assert ReplyParser.parse(CHAT, text) == Reply(None, text, [])


def test_a_call_that_the_model_restarted_is_read_from_its_second_start():
    broken = block(HULL).partition("ull")[0]
    reply = ReplyParser.parse(CHAT, broken + block(invoke("tide", port="Wick")))
    assert calls(reply) == [{"name": "tide", "arguments": {"port": "Wick"}}]
    assert reply.content == broken


def test_with_no_tools_markup_stays_text():
    assert ReplyParser.parse(ReplyContext(), block(HULL)).content == block(HULL)


def test_a_call_with_an_unreadable_parameter_comes_back_as_text():
    text = block(HULL.replace("</｜DSML｜invoke>", "days: 3\n</｜DSML｜invoke>"))
    reply = ReplyParser.parse(CHAT, text)
    assert not reply.calls
    assert "days: 3" in reply.content


@pytest.mark.parametrize("repeated", ["", BLOCK_OPENING, '<｜DSML｜invoke name="tide">\n'])
def test_a_reply_continues_from_a_prefilled_invoke(repeated):
    context = ReplyContext(tools=TOOLS, in_block=True, named_tool="tide")
    reply = ReplyParser.parse(context, repeated + block(HULL).partition('"tide">\n')[2])
    assert calls(reply) == [{"name": "tide", "arguments": {"port": "Hull"}}]
    assert reply.content is None


def test_a_string_value_streams_as_it_comes():
    parser = ReplyParser(CHAT)
    parser.feed(block(HULL).partition("Hull")[0])
    for word in ("Kingston", ' "upon"', " Hull"):
        assert parser.feed(word) == [(Part.ARGUMENTS, word.replace('"', '\\"'))]


def test_a_call_in_open_reasoning_is_held_until_the_turn_ends():
    parser = ReplyParser(THINKING)
    assert {event.part for event in parser.feed("Hm." + block(HULL))} == {Part.REASONING}
    assert (Part.CALL_START, "tide") in parser.finish()


def test_a_call_in_reasoning_is_not_run_when_a_limit_ends_the_turn():
    assert not ReplyParser.parse(THINKING, "Hm." + block(HULL), truncated=True).calls

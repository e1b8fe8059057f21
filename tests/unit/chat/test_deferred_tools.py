"""A deferred tool is listed where it is loaded, so that the prompt before that place stays."""

import re
from itertools import chain

import pytest

from dsv4_patch.apis.messages_request import as_chat_request
from dsv4_patch.chat import ReplyParser, Revision, encode, protocol, read_request
from dsv4_twin.rehearsed import block, invoke
from support.cases import assistant, past_call, result, tool, user

SEARCH = tool("search", query="string")


def deferred(name):
    return tool(name, days="integer") | {"defer_loading": True}


def search(id_, *found):
    references = [{"type": "tool_reference", "tool_name": name} for name in found]
    return [assistant("", past_call(id_, "search", query="?")), result(id_, references)]


def prompt(messages, tools, **options):
    return encode(read_request({"messages": messages, "tools": tools, **options}), Revision.JULY)


def lists(prompt):
    """The names in each list of tools."""
    blocks = (each.partition(protocol.TOOLS_TAIL)[0] for each in prompt.text.split("## Tools")[1:])
    return [re.findall(r'^{"name": "(\w+)"', each, re.MULTILINE) for each in blocks]


def test_it_has_the_form_that_deepseeks_encoder_gives_a_developers_tools():
    loaded = prompt([user("q"), *search("a", "tide")], [SEARCH, deferred("tide"), deferred("wind")])
    developer = {"role": "developer", "content": "X", "tools": [tool("tide", days="integer")]}
    assert lists(loaded) == [["search"], ["tide"]]
    tail = prompt([developer], None).text.partition("X")[2]
    assert loaded.text.endswith(f"<tool_result>tide</tool_result>{tail}")


def test_a_tool_is_listed_once_and_one_turn_has_one_list():
    calls = assistant("", past_call("a", "search"), past_call("b", "search"))
    results = [search("a", "tide", "tide", "search")[1], search("b", "wind", "unknown")[1]]
    messages = [user("q"), calls, *results, *search("c", "wind")]
    found = prompt(messages, [SEARCH, deferred("tide"), deferred("wind")])
    assert lists(found) == [["search"], ["tide", "wind"]]


def test_a_result_may_bring_the_schema_itself_and_a_changed_one_is_listed_again():
    def brings(id_, found):
        return [assistant("", past_call(id_, "search")), result(id_, "") | {"tools": [found]}]

    turns = [*brings("a", tool("tide")), *brings("b", tool("tide")), *brings("c", deferred("tide"))]
    assert lists(prompt([user("q"), *turns], [SEARCH])) == [["search"], ["tide"], ["tide"]]


def test_with_no_tool_to_load_them_all_are_listed():
    assert lists(prompt([user("q")], [deferred("tide"), deferred("wind")])) == [["tide", "wind"]]


def test_a_forced_or_called_tool_needs_no_search():
    tools = [SEARCH, deferred("tide")]
    forced = prompt([user("q")], tools, tool_choice={"function": {"name": "tide"}})
    called = prompt([user("q"), assistant("", past_call("a", "tide")), result("a", "")], tools)
    assert lists(forced) == [["search"], ["tide"]]
    assert called.text.startswith(forced.text)


def test_a_call_of_a_tool_that_is_not_loaded_is_still_read_by_its_schema():
    context = prompt([user("q")], [SEARCH, deferred("tide")]).reply
    output = block(invoke("tide", days="3"))
    assert ReplyParser.parse(context, output).calls == [("tide", '{"days": 3}')]


def test_choice_none_lists_no_loaded_tool():
    messages = [user("q"), *search("a", "tide")]
    assert lists(prompt(messages, [SEARCH, deferred("tide")], tool_choice="none")) == []


@pytest.mark.parametrize("sends_all", [False, True], ids=["as-claude-code", "all-at-once"])
def test_each_prompt_of_a_conversation_begins_with_the_last(rng, prompt_tokenizer, sends_all):
    names = [f"tool{n}" for n in range(6)]
    for _ in range(20):
        messages, found, last = [user("q")], set(), []
        thinking = rng.random() < 0.5
        for turn in range(6):
            sent = [SEARCH, *(deferred(name) for name in names if sends_all or name in found)]
            written = prompt(messages, rng.sample(sent, len(sent)), thinking=thinking)
            ids = prompt_tokenizer.token_ids(written)
            assert ids[: len(last)] == last
            assert sorted(chain(*lists(written))) == ["search", *sorted(found)]
            last, more = ids, rng.sample(names, rng.randint(0, 2))
            found |= set(more)
            messages += search(str(turn), *more) + [user("go on")] * rng.randint(0, 1)


def in_messages(messages, tools):
    return encode(
        read_request(as_chat_request({"messages": messages, "tools": tools})), Revision.JULY
    )


def test_a_system_message_adds_a_tool_at_its_own_place():
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    def defined(name, **more):
        return {"name": name, "input_schema": {}, **more}

    tools = [defined("a"), defined("b"), defined("c", defer_loading=True)]
    messages = [user("q"), assistant("So."), user("p")]
    messages += [change("addition", name="c"), change("addition", definition=defined("d"))]
    assert lists(in_messages(messages, tools)) == [["a", "b"], ["c", "d"]]
    messages += [change("removal", name=name) for name in "abd"] + [change("addition", name="b")]
    assert lists(in_messages(messages, tools)) == [["b"], ["c"]]


def test_in_place_of_anthropics_hosted_search_every_tool_is_listed():
    tools = [
        {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
        {"name": "a", "input_schema": {}},
        {"name": "b", "input_schema": {}, "defer_loading": True},
    ]
    assert lists(in_messages([user("q")], tools)) == [["a", "b"]]

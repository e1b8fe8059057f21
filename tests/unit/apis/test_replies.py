"""Each API's stream adds up to its whole reply, for any text and any split into deltas."""

import json
from dataclasses import replace
from itertools import groupby
from unittest.mock import patch

import pytest

from dsv4_patch.apis import DATA, compact_json
from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.apis.chat_stream import StreamRewriter
from dsv4_patch.apis.messages_reply import Interrupted, Limits, MessageEvents, whole_message
from dsv4_patch.apis.responses_reply import OutputItems
from dsv4_patch.apis.responses_tools import Toolset
from dsv4_patch.chat import ReplyContext
from dsv4_patch.chat.conversation import Tool
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.reply_reader import ReplyOptions, ReplyReader
from dsv4_twin.rehearsed import block, invoke
from support import randomly
from support.api import Turn
from support.cases import is_json

USAGE = {"prompt_tokens": 3, "completion_tokens": 4}
LIMITS = Limits(max_model_len=100, stop_sequences=["END"])
# vllm 0.13.0 writes the second.
NULLS_IN_A_DELTA = [(), ("reasoning_content",)]


def replies(rng):
    """Returns the options, the deltas with their finish reasons, and the whole reply."""
    for _ in range(400):
        output, finish = randomly.model_output(rng), rng.choice(("stop", "stop", "length"))
        options = ReplyOptions(
            ReplyContext(thinking=rng.random() < 0.5, tools=(Tool("tide", "", {}),)),
            reasoning_fields=rng.choice(((), ("reasoning",), ("reasoning", "reasoning_content"))),
            include_reasoning=rng.random() < 0.8,
            parallel_calls=rng.random() < 0.8,
        )
        whole = Turn()
        whole.add(
            ChoiceParser(options).whole({"message": {"content": output}, "finish_reason": finish})
        )
        *deltas, last = randomly.split(rng, output)
        yield options, [*((delta, None) for delta in deltas), (last, finish)], whole


def chat_chunks(options, deltas, choices=1, nulls=(), **fields):
    rewriter = StreamRewriter(options, lambda usage, _: usage)
    for text, reason in deltas:
        for index in range(choices):
            delta = {"content": text, **dict.fromkeys(nulls)}
            choice = {"index": index, "delta": delta, "finish_reason": reason}
            chunk = {"id": '"delta":{"content":', "model": "m", "choices": [choice], **fields}
            for line in rewriter.rewrite(f"{DATA}{compact_json(chunk)}\n\n"):
                assert line.endswith("}\n\n")
                yield json.loads(line.removeprefix(DATA))


@pytest.mark.parametrize("nulls", NULLS_IN_A_DELTA)
def test_a_chat_stream_adds_up_to_the_whole_reply(rng, nulls):
    for options, deltas, whole in replies(rng):
        turns = [Turn(), Turn()]
        for chunk in chat_chunks(options, deltas, choices=2, nulls=nulls):
            (choice,) = chunk["choices"]
            assert len(choice["delta"].keys() - {"reasoning_content"}) <= 1
            turns[choice["index"]].add(choice, options.reasoning_fields or ("reasoning",))
        for turn in turns:
            turn.calls = turn.whole_calls
            assert turn == whole, deltas


@pytest.mark.parametrize("nulls", NULLS_IN_A_DELTA)
def test_only_a_choices_first_chunk_of_text_is_parsed_whole(nulls):
    options = ReplyOptions(ReplyContext(thinking=True), ("reasoning", "reasoning_content"))
    with patch("json.loads", wraps=json.loads) as loads:
        chunks = list(chat_chunks(options, [("tide", None)] * 50, nulls=nulls))
    assert [chunk["choices"][0]["delta"] for chunk in chunks] == [
        {"reasoning": "tide", "reasoning_content": "tide"}
    ] * 50
    assert sum('{"content":"tide"' in call.args[0] for call in loads.call_args_list) == 1


def test_each_chunk_keeps_its_own_usage_amended_for_its_choice():
    options = ReplyOptions(ReplyContext(), ())
    rewrite = StreamRewriter(options, lambda usage, index: usage | {"of": index}).rewrite
    for step in range(6):
        choice = {"index": step % 2, "delta": {"content": '],"usage":'}, "finish_reason": None}
        chunk = {"choices": [choice], "usage": {"completion_tokens": step}, "later": step}
        (line,) = rewrite(f"{DATA}{compact_json(chunk)}\n\n")
        chunk["usage"]["of"] = step % 2
        assert json.loads(line.removeprefix(DATA)) == chunk


def test_a_messages_stream_adds_up_to_the_whole_reply(rng):
    for options, deltas, whole in replies(rng):
        chunks = [*chat_chunks(options, deltas, usage=USAGE), {"choices": [], "usage": USAGE}]
        translate = MessageEvents(LIMITS).of
        _, *events, ending, _ = (event for chunk in chunks for event in translate(chunk))
        blocks = []
        for event in (each for each in events if each["type"] != "ping"):
            if "content_block" in event:
                blocks.append([event["content_block"]["type"], ""])
            pieces = (
                event.get("delta", {}).get(key, "") for key in ("thinking", "text", "partial_json")
            )
            blocks[event["index"]][1] += "".join(pieces)
        calls = assert_same(blocks, ("thinking", "text", "tool_use"), whole)
        assert all(map(is_json, calls))
        assert (ending["delta"]["stop_reason"] == "tool_use") == (whole.finish == "tool_calls")


def test_a_held_call_keeps_a_messages_stream_alive():
    options = ReplyOptions(ReplyContext(tools=(Tool("tide", "", {}),)), ())
    opening = block(invoke("tide", port="Hull")).partition("Hull")[0]
    translate = MessageEvents(LIMITS).of
    chunks = chat_chunks(options, [(opening, None), *[("word ", None)] * 100], usage=USAGE)
    kinds = [event["type"] for chunk in chunks for event in translate(chunk)]
    assert kinds == ["message_start", "ping", "ping", "ping"]


def message_ending(finish, stop, tokens):
    choice = {"message": {}, "finish_reason": finish, "stop_reason": stop}
    usage = USAGE | {"completion_tokens": tokens}
    completion = {"id": "", "model": "", "choices": [choice], "usage": usage}
    return whole_message(completion, LIMITS)["stop_reason"]


@pytest.mark.parametrize(
    ("finish", "stop", "tokens", "reason"),
    [
        ("stop", None, 97, "end_turn"),
        ("stop", "END", 4, "stop_sequence"),
        ("length", None, 96, "max_tokens"),
        ("length", None, 97, "model_context_window_exceeded"),
    ],
)
def test_a_message_says_why_it_ended(finish, stop, tokens, reason):
    assert message_ending(finish, stop, tokens) == reason


@pytest.mark.parametrize(("finish", "stop"), [("abort", None), ("stop", "recomputed")])
def test_a_message_that_the_server_dropped_is_an_error_to_retry(finish, stop):
    with pytest.raises(Interrupted):
        message_ending(finish, stop, 4)
    translate = MessageEvents(LIMITS).of
    choices = [{"delta": {}, "finish_reason": finish, "stop_reason": stop}]
    chunks = ({"id": "", "model": "", "choices": each, "usage": USAGE} for each in (choices, []))
    *_, last = (event for chunk in chunks for event in translate(chunk))
    assert last["error"]["type"] == "overloaded_error"


def test_a_resumed_stream_adds_up_to_the_uncut_one(rng):
    for options, deltas, whole in replies(rng):
        cut, turn = rng.randrange(len(deltas)), Turn()
        earlier = replace(options, may_be_recomputed=True)
        reader = ReplyReader(earlier)
        events = [e for text, _ in deltas[:cut] for e in reader.read(text, None, None)]
        for delta in ChoiceParser(earlier).deltas(
            events + reader.read("", "stop", "recomputed"), 0
        ):
            turn.add({"delta": delta, "finish_reason": None})
        later = replace(earlier, resumed="".join(text for text, _ in deltas[:cut]))
        for chunk in chat_chunks(later, deltas[cut:]):
            turn.add(chunk["choices"][0])
        turn.calls = turn.whole_calls
        assert turn == whole, deltas


@pytest.mark.parametrize("step", [1, 3, 99])
def test_a_response_message_gets_the_logprobs_of_its_own_tokens(step):
    tokens = ["High", " ", " tide", *block(invoke("tide", port="Hull")), ""]
    reader = ReplyReader(ReplyOptions(ReplyContext(tools=(Tool("tide", "", {}),)), ()))
    output = OutputItems(Toolset(Field(None)))
    for start in range(0, len(tokens), step):
        said = tokens[start : start + step]
        list(output.add(reader.read("".join(said), None, None), [{"token": t} for t in said]))
    (part,) = output.items[0]["content"]
    assert [each["token"] for each in part["logprobs"]] == tokens[:3]


def test_a_responses_stream_adds_up_to_the_whole_reply(rng):
    for options, deltas, whole in replies(rng):
        reader, output = ReplyReader(options), OutputItems(Toolset(Field(None)), rng.random() < 0.5)
        events = [e for text, reason in deltas for e in output.add(reader.read(text, reason, None))]
        events += output.close()
        items = [[item["type"], ""] for item in output.items]
        for event in events:
            items[event["output_index"]][1] += event.get("delta", "")
        assert_same(items, ("reasoning", "message", "function_call"), whole)
        kept = [item["arguments"] for item in output.whole if "arguments" in item]
        assert kept == [call["arguments"] for call in whole.calls]


def assert_same(parts, kinds, whole):
    thoughts, texts, calls = ([text for kind, text in parts if kind == each] for each in kinds)
    assert ("".join(thoughts), "".join(texts)) == (whole.reasoning or "", whole.content or "")
    assert list(filter(is_json, calls)) == [call["arguments"] for call in whole.calls]
    return calls


def test_gathering_arguments_gives_fewer_events_that_add_up_to_the_same(rng):
    context = ReplyContext(tools=(Tool("tide", "", {}),))
    output = block(invoke("tide", port="Hull & " * 100, days=3), invoke("tide", port="Wick"))

    def events(least, text, ending, resumed=""):
        options = {"least_arguments": least, "may_be_recomputed": True, "resumed": resumed}
        reader = ReplyReader(ReplyOptions(context, (), **options))
        found = [event for delta in text for event in reader.read(delta, None, None)]
        return found + reader.read("", *ending)

    def joined(found):
        runs = groupby(found, key=lambda event: event.part)
        return [(part, "".join(event.text for event in run)) for part, run in runs]

    stop = ("stop", None)
    assert len(events(32, output, stop)) * 10 < len(events(0, output, stop))
    for cut in rng.sample(range(len(output)), 40):
        head, rest, limit = output[:cut], output[cut:], ("length", None)
        assert joined(events(32, head, limit)) == joined(events(0, head, limit))
        in_two = events(32, head, ("stop", "recomputed")) + events(32, rest, stop, resumed=head)
        assert joined(in_two) == joined(events(0, output, stop))

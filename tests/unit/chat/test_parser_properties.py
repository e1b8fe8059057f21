"""Properties of the parser that hold for any output."""

import json
import re
import sys
from itertools import groupby

import jiter
import pytest

from devkit.runaways import RUNAWAYS
from dsv4_patch.chat import Reply, ReplyContext, ReplyParser, Revision, encode, read_request
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.lexer import Lexer
from dsv4_patch.chat.protocol import EOS
from dsv4_patch.chat.reply import Part
from dsv4_patch.chat.tools import read_tools
from dsv4_twin.rehearsed import block, invoke
from support import randomly
from support.cases import CASES, assistant, is_json, past_call, tool, typed, user

TOOL = tool("tide", port="string", days="integer")
TOOLS = read_tools(Field([TOOL, *(each for case in CASES for each in case["tools"])]))
CONTEXTS = (
    *2 * (ReplyContext(tools=TOOLS), ReplyContext(thinking=True, tools=TOOLS)),
    ReplyContext(),
    ReplyContext(thinking=True),
    ReplyContext(tools=TOOLS, in_block=True),
    ReplyContext(tools=TOOLS, in_block=True, named_tool="tide"),
)


def events_of(context, deltas, truncated=False):
    parser = ReplyParser(context)
    events = [event for delta in deltas for event in parser.feed(delta)]
    return events + parser.finish(truncated=truncated)


def joined(events):
    runs = groupby(events, key=lambda event: event.part)
    return [(part, "".join(event.text for event in run)) for part, run in runs]


def test_any_split_of_any_text_gives_the_events_of_the_whole(rng):
    for _ in range(800):
        output, context = randomly.model_output(rng), rng.choice(CONTEXTS)
        truncated = rng.random() < 0.3
        whole = joined(events_of(context, [output], truncated))
        for deltas in (output, randomly.split(rng, output)):
            assert joined(events_of(context, deltas, truncated)) == whole, repr(output)


def test_arguments_are_json_exactly_when_the_call_has_ended(rng):
    seen = set()
    for _ in range(1500):
        output = randomly.model_output(rng)
        events = joined(events_of(rng.choice(CONTEXTS), [output], rng.random() < 0.3))
        for (part, text), (following, _) in zip(events, [*events[1:], (None, "")], strict=False):
            if part is Part.ARGUMENTS:
                assert is_json(text) == (following is Part.CALL_END), repr(output)
                seen.add(is_json(text))
    assert seen == {True, False}


def test_no_client_can_complete_the_arguments_of_a_cut_off_call():
    """Uses the reader of pydantic and Anthropic's client, which repairs unfinished JSON."""
    output = block(invoke("tide", port="Hull", days=12))
    for cut in range(output.index("Hull"), output.index("</｜DSML｜invoke>")):
        events = joined(events_of(CONTEXTS[0], [output[:cut]], truncated=True))
        with pytest.raises(ValueError, match=r"expected|must be"):
            jiter.from_json(dict(events)[Part.ARGUMENTS].encode(), partial_mode=True)


def test_no_word_is_lost_from_a_turn_that_the_model_ended(rng):
    for _ in range(1500):
        tokens = Lexer().feed(randomly.model_output(rng) + " ")
        places = set(rng.choices(range(len(tokens) or 1), k=3))
        output = "".join(
            f" word{at}_ {t.raw}" if at in places else t.raw for at, t in enumerate(tokens)
        )
        reply = repr(Reply.of(events_of(rng.choice(CONTEXTS), [output])))
        assert all(word in reply for word in re.findall(r"word\d+_", output)), repr(output)


def test_a_turn_that_the_encoder_wrote_parses_back_to_itself(rng):
    in_values = (*randomly.WORDS, *randomly.CODE_MARKS, *randomly.THINK_TAGS, *randomly.BLOCK_TAGS)
    for _ in range(500):
        thinking = rng.random() < 0.5
        reasoning, content = randomly.text(rng) if thinking else "", randomly.text(rng)
        arguments = [randomly.json_object(rng, in_values) for _ in range(rng.randint(0, 3))]
        calls = [past_call("", "tide") for _ in arguments]
        for call, each in zip(calls, arguments, strict=True):
            call["function"]["arguments"] = json.dumps(each)
        body = {
            "tools": [tool("tide", port="string")],
            "thinking": thinking,
            "add_generation_prompt": False,
        }
        turn = assistant(content, *calls, reasoning=reasoning)
        asked = encode(
            read_request({**body, "messages": [user("?")], "add_generation_prompt": True}),
            Revision.JULY,
        )
        answered = encode(read_request({**body, "messages": [user("?"), turn]}), Revision.JULY)
        output = answered.text.removeprefix(asked.text).removesuffix(EOS)

        reply = Reply.of(events_of(asked.reply, randomly.split(rng, output)))

        assert (reply.reasoning or "", reply.content or "") == (reasoning, content), repr(output)
        assert typed([json.loads(call.arguments) for call in reply.calls]) == typed(arguments)


def test_wherever_a_limit_cuts_a_block_only_whole_calls_come_out():
    first, second = invoke("tide", port="Hull", days=12), invoke("tide", days=3, port="Wick")
    output = "Looking." + block(first, second)
    ends = [output.index(each) + len(each.rstrip()) for each in (first, second)]
    for cut in range(len("Looking.\n\n<"), len(output)):
        reply = ReplyParser.parse(ReplyContext(tools=TOOLS), output[:cut], truncated=True)
        assert len(reply.calls) == sum(end <= cut for end in ends), output[:cut]
        assert reply.content == "Looking.", output[:cut]


@pytest.mark.parametrize("name", RUNAWAYS)
@pytest.mark.parametrize("thinking", [False, True])
def test_a_runaway_output_takes_steps_in_proportion_to_its_length(name, thinking):
    """Counts function calls. `scripts/bench parser` also measures the time inside them."""

    def steps(repeats):
        count = 0

        def tick(*_):
            nonlocal count
            count += 1

        opening, unit = RUNAWAYS[name]
        sys.setprofile(tick)
        try:
            events_of(ReplyContext(thinking, TOOLS), [opening, *[unit] * repeats])
        finally:
            sys.setprofile(None)
        return count

    assert steps(4400) < 2.3 * steps(2200)

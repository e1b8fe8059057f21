"""The parser with token ids, which tell a control token from a quotation of one."""

import json

import pytest

from dsv4_patch.chat import Reply, ReplyContext, ReplyParser, Spelling
from dsv4_patch.chat.characters import finished_length
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.protocol import BOS
from dsv4_patch.chat.tools import read_tools
from dsv4_twin.rehearsed import TOKEN_BREAK, block, invoke, plain, script_ids
from support import randomly
from support.quoting import BASH, CLOSER, ENDING, OPEN_WRITE, TOOLS, each_quoting

CHAT = ReplyContext(tools=read_tools(Field(TOOLS)))
THINKING = ReplyContext(True, CHAT.tools)


@pytest.fixture
def parse(tokenizer):
    def parse(context, script, rng=None, truncated=False):
        """Parses a script. With `rng`, the text lags behind the ids, as with stop strings."""
        ids = script_ids(script, lambda text: tokenizer.encode(text).ids)
        spelling, events, given = Spelling(tokenizer), [], 0
        parser = ReplyParser(context, spelling)
        seen = []
        for step in randomly.split(rng, ids) if rng else [ids]:
            spelling.add(step)
            seen += step
            text = tokenizer.decode(seen[: finished_length(tokenizer, seen)])
            end = max(given, len(text) - (rng.choice((0, 0, 5)) if rng else 0))
            events += parser.feed(text[given:end])
            given = end
        events += parser.feed(tokenizer.decode(ids)[given:])
        return Reply.of(events + parser.finish(truncated=truncated))

    return parse


def calls(reply):
    return tuple((name, json.loads(arguments)) for name, arguments in reply.calls)


@each_quoting
def test_quoting(parse, quoting):
    reply = parse(THINKING if quoting.thinking else CHAT, quoting.script)
    assert (reply.content, calls(reply), reply.reasoning) == quoting[1:]


def test_whatever_is_quoted_stays_where_it_was_written(parse, rng):
    pieces = (*randomly.WORDS, *randomly.MARKUP, BASH, ENDING)
    for _ in range(300):
        reasoning, said, file = (randomly.text(rng, pieces) for _ in range(3))
        script = f"{plain(reasoning)}.</think>{plain(said)}." + block(
            invoke("write", text=plain(file))
        )
        reply = parse(THINKING, script, rng)
        assert calls(reply) == (("write", {"text": file}),), repr(script)
        assert (reply.reasoning, reply.content) == (f"{reasoning}.", f"{said}."), repr(script)


def test_a_reply_with_only_control_markers_parses_like_its_text(parse, rng):
    for _ in range(300):
        output, context = randomly.model_output(rng), rng.choice((CHAT, THINKING))
        assert parse(context, output, rng) == ReplyParser.parse(context, output), repr(output)


def test_step_sizes_do_not_matter_when_both_kinds_of_marker_occur(parse, rng):
    for _ in range(300):
        pieces = randomly.split(rng, randomly.model_output(rng))
        script = "".join(rng.choice((plain, str))(piece) for piece in pieces)
        context, truncated = rng.choice((CHAT, THINKING)), rng.random() < 0.3
        whole = parse(context, script, truncated=truncated)
        assert parse(context, script, rng, truncated) == whole, repr(script)


@pytest.mark.parametrize("script", [OPEN_WRITE + "hi" + plain(ENDING), plain(BASH)])
def test_ordinary_tokens_end_no_call_when_a_limit_ends_the_turn(parse, script):
    assert not parse(CHAT, script, truncated=True).calls


def test_a_marker_stays_ordinary_across_tokens_that_have_no_text(parse):
    hidden = plain(CLOSER).replace(TOKEN_BREAK, BOS * 40)
    script = block(invoke("write", text=hidden))
    assert calls(parse(CHAT, script)) == (("write", {"text": CLOSER}),)

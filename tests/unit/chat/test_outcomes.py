"""What the parser says became of each call. The expected outcomes are model-labelled."""

import pytest

from dsv4_patch.chat import Reply, ReplyContext, ReplyParser
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.outcomes import Outcome
from dsv4_patch.chat.reply_reader import RECOMPUTED, ReplyOptions, ReplyReader
from dsv4_patch.chat.request import read_tools
from dsv4_twin.rehearsed import BLOCK_OPENING, block, invoke
from support import randomly
from support.cases import each_case, tool

TOOLS = read_tools(Field([tool("tide", port="string", days="integer")]))
CHAT, THINKING = (ReplyContext(thinking, TOOLS) for thinking in (False, True))
HULL = invoke("tide", port="Hull")
NAMELESS = HULL.replace("invoke name", "invoke nam")
LOSES_A_VALUE = HULL.replace("</｜DSML｜invoke>", "days: 3\n</｜DSML｜invoke>")
# In these, only the white space or the number of blocks is unusual.
EXACT_CALLS = ("rec-no-blank-line", "rec-indented", "rec-two-blocks", "pol-draft-in-reasoning")
CUT_CALLS = ("cut-after-name", "cut-in-value", "cut-second-call")


def read(context, deltas, truncated=False):
    parser = ReplyParser(context)
    events = [event for delta in deltas for event in parser.feed(delta)]
    reply = Reply.of(events + parser.finish(truncated=truncated))
    return reply, [outcome.value for outcome in parser.outcomes]


@each_case
def test_case(case):
    name = case["id"]
    is_exact = not name.startswith(("rec-", "pol-")) or name in EXACT_CALLS
    expected = ["parsed" if is_exact else "recovered"] * len(case["expect"]["tool_calls"])
    if name in CUT_CALLS:
        expected.append("cut_off")
    context = ReplyContext(case["thinking"], read_tools(Field(case["tools"])))
    assert read(context, case["output"], case["finish"] == "length")[1] == expected


@pytest.mark.parametrize(
    ("context", "output", "expected"),
    [
        (CHAT, block(NAMELESS), ["unreadable"]),
        (CHAT, block(NAMELESS, NAMELESS), ["unreadable"] * 2),
        (CHAT, block(HULL, NAMELESS), ["parsed", "unreadable"]),
        (CHAT, block(LOSES_A_VALUE), ["unreadable"]),
        (CHAT, block(LOSES_A_VALUE, HULL), ["recovered", "unreadable"]),
        (CHAT, block('{"name": "tide"}\n'), ["unreadable"]),
        (CHAT, block(HULL).partition("ull")[0], ["unreadable"]),
        (CHAT, block(HULL, HULL.replace(' string="true"', "")), ["parsed", "recovered"]),
        (CHAT, block(HULL.replace(' string="true"', ""), HULL), ["recovered", "parsed"]),
        (THINKING, "Hm." + block(NAMELESS), ["unreadable"]),
        (THINKING, f"Hm.{block(NAMELESS)}</think>No.", []),
        (ReplyContext(), block(NAMELESS), []),
        (
            ReplyContext(tools=TOOLS, in_block=True),
            block(HULL).removeprefix(BLOCK_OPENING),
            ["parsed"],
        ),
    ],
)
def test_broken_calls(context, output, expected):
    assert read(context, [output])[1] == expected


def test_a_limit_inside_any_call_cuts_off_that_call():
    output = block(HULL, HULL)
    second = output.rindex(HULL)
    for cut in range(second + len("<｜"), second + len(HULL.rstrip())):
        assert read(CHAT, [output[:cut]], truncated=True)[1] == ["parsed", "cut_off"], output[:cut]


def test_each_call_of_any_reply_counts_once_however_it_is_split(rng):
    seen = set()
    for _ in range(800):
        output, context = randomly.model_output(rng), rng.choice((CHAT, THINKING))
        truncated = rng.random() < 0.3
        reply, outcomes = read(context, [output], truncated)
        assert outcomes.count("parsed") + outcomes.count("recovered") == len(reply.calls), output
        assert outcomes.count("cut_off") <= truncated
        assert read(context, randomly.split(rng, output), truncated)[1] == outcomes, repr(output)
        seen.update(outcomes)
    assert len(seen) == len(Outcome)


def test_a_resumed_reply_counts_only_when_it_ends():
    counted, output = [], block(HULL, HULL)
    middle = output.rindex("Hull")
    options = {"may_be_recomputed": True, "on_end": counted.extend}
    ReplyReader(ReplyOptions(CHAT, (), **options)).read(output[:middle], "stop", RECOMPUTED)
    resumed = ReplyReader(ReplyOptions(CHAT, (), resumed=output[:middle], **options))
    assert not counted
    resumed.read(output[middle:], "stop", None)
    assert counted == [Outcome.PARSED] * 2

"""Whatever the model says and however it is cut, each API's stream adds up to its whole reply."""

import json

from dsv4_patch.apis import DATA, compact_json
from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.apis.chat_stream import StreamRewriter
from dsv4_patch.apis.messages_reply import MessageEvents
from dsv4_patch.apis.responses_reply import OutputItems
from dsv4_patch.chat import ReplyContext
from dsv4_patch.chat.conversation import Tool
from dsv4_patch.chat.reply_reader import ReplyOptions, ReplyReader
from support import randomly
from support.api import Turn
from support.cases import is_json

USAGE = {"prompt_tokens": 3, "completion_tokens": 4}


def replies(rng):
    """The options, the deltas with their finish reasons, and the whole reply."""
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


def chat_chunks(options, deltas, choices=1, **fields):
    rewriter = StreamRewriter(options, lambda usage, _: usage)
    for text, reason in deltas:
        for index in range(choices):
            choice = {"index": index, "delta": {"content": text}, "finish_reason": reason}
            chunk = {"id": '"delta":{"content":', "model": "m", "choices": [choice], **fields}
            for line in rewriter.rewrite(f"{DATA}{compact_json(chunk)}\n\n"):
                assert line.endswith("}\n\n")
                yield json.loads(line.removeprefix(DATA))


def test_chat(rng):
    for options, deltas, whole in replies(rng):
        turns = [Turn(), Turn()]
        for chunk in chat_chunks(options, deltas, choices=2):
            (choice,) = chunk["choices"]
            assert len(choice["delta"].keys() - {"reasoning_content"}) <= 1
            turns[choice["index"]].add(choice, options.reasoning_fields or ("reasoning",))
        for turn in turns:
            turn.calls = [call for call in turn.calls if is_json(call["arguments"])]
            assert turn == whole, deltas


def test_messages(rng):
    for options, deltas, whole in replies(rng):
        chunks = [*chat_chunks(options, deltas, usage=USAGE), {"choices": [], "usage": USAGE}]
        translate = MessageEvents().of
        _, *events, ending, _ = (event for chunk in chunks for event in translate(chunk))
        blocks = []
        for event in events:
            if "content_block" in event:
                blocks.append([event["content_block"]["type"], ""])
            pieces = (
                event.get("delta", {}).get(key, "") for key in ("thinking", "text", "partial_json")
            )
            blocks[event["index"]][1] += "".join(pieces)
        calls = assert_same(blocks, ("thinking", "text", "tool_use"), whole)
        may_run = whole.finish == "tool_calls" and all(map(is_json, calls))
        assert (ending["delta"]["stop_reason"] == "tool_use") == may_run


def test_responses(rng):
    for options, deltas, whole in replies(rng):
        reader, output = ReplyReader(options), OutputItems()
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

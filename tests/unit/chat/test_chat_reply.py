from dsv4_patch.apis.chat_reply import ChoiceParser
from dsv4_patch.chat import ReplyContext
from dsv4_patch.chat.conversation import Tool
from dsv4_patch.chat.reply_reader import ReplyOptions
from support import randomly
from support.api import Turn
from support.cases import is_json


def test_a_stream_adds_up_to_the_whole_reply_but_for_calls_that_cannot_run(rng):
    for _ in range(500):
        output, finish = randomly.model_output(rng), rng.choice(("stop", "stop", "length"))
        options = ReplyOptions(
            ReplyContext(thinking=rng.random() < 0.5, tools=(Tool("tide", "", {}),)),
            reasoning_fields=rng.choice(((), ("reasoning", "reasoning_content"))),
            include_reasoning=rng.random() < 0.8,
            parallel_calls=rng.random() < 0.8,
        )
        whole, streamed, parser = Turn(), Turn(), ChoiceParser(options)

        whole.add(
            ChoiceParser(options).whole({"message": {"content": output}, "finish_reason": finish})
        )
        deltas = randomly.split(rng, output)
        for number, delta in enumerate(deltas, 1):
            reason = finish if number == len(deltas) else None
            for choice in parser.streamed(
                {"index": 0, "delta": {"content": delta}, "finish_reason": reason}
            ):
                assert len(choice["delta"].keys() - {"reasoning_content"}) <= 1
                streamed.add(choice)

        streamed.calls = [call for call in streamed.calls if is_json(call["arguments"])]
        assert streamed == whole, repr(output)

"""Prints the microseconds that parsers spend on a streamed token, as JSON.

`served MODEL` runs in vllm 0.36.0's stack. Ours is charged for all that it adds to stock's raw
stream, reading and writing the chunks included. `bare TOKENIZER` runs beside deepseek-recipe.
"""

import asyncio
import json
import sys
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from dsv4_patch.apis import compact_json
from dsv4_patch.chat import ReplyContext, ReplyParser
from dsv4_patch.chat.conversation import Tool

# Ten tokens.
_LINE = ' The tide is "high" at noon.\n'
_REPLIES = {
    "reasoning and an answer": "{half}</think>{half}",
    "one long argument": (
        '</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n'
        '<｜DSML｜parameter name="text" string="true">{half}{half}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    ),
}
_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
_CONTEXT = ReplyContext(thinking=True, tools=(Tool("write", "", _SCHEMA),))
_BODY = {
    "model": "DeepSeek-V4-Pro",
    "messages": [{"role": "user", "content": "Go on."}],
    "tools": [{"type": "function", "function": {"name": "write", "parameters": _SCHEMA}}],
    "stream": True,
}
Steps = Sequence[tuple[int, str]]


def _microseconds(
    prepare: Callable[[Steps], Callable[[], object]], file: str, reply: str, tokens: int
) -> float:
    tokenizer = Tokenizer.from_file(file)
    ids = tokenizer.encode(reply.format(half=_LINE * (tokens // 20))).ids
    steps = [(each, tokenizer.decode([each])) for each in ids]
    times = []
    for _ in range(max(3, 20_000 // tokens)):
        run = prepare(steps)
        started = time.process_time()
        run()
        times.append(time.process_time() - started)
    return min(times) / len(steps) * 1e6


def _served(model: str) -> dict[str, dict[str, float]]:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager
    from vllm.tokenizers import get_tokenizer

    tokenizer = get_tokenizer(model, tokenizer_mode="deepseek_v4")
    parser_class = ParserManager.get_parser("deepseek_v4", "deepseek_v4", enable_auto_tools=True)
    request = ChatCompletionRequest(**_BODY)
    prompt = tokenizer.encode("<think>", add_special_tokens=False)

    def stock(steps: Steps) -> Callable[[], object]:
        parser = parser_class(tokenizer, request.tools, chat_template_kwargs={"thinking": True})
        parse = partial(
            parser.parse_delta, request=request, prompt_token_ids=prompt, finished=False
        )
        return lambda: all(parse(text, [token]) or True for token, text in steps)

    cost = partial(_microseconds, file=f"{model}/tokenizer.json")
    return {
        name: {
            "ours at 1k": cost(_ours_served, reply=reply, tokens=1000),
            "stock at 1k": cost(stock, reply=reply, tokens=1000),
            "ours at 100k": cost(_ours_served, reply=reply, tokens=100_000),
            "stock at 10k": cost(stock, reply=reply, tokens=10_000),
        }
        for name, reply in _REPLIES.items()
    }


def _ours_served(steps: Steps) -> Callable[[], object]:
    from dsv4_patch.chat.reply_reader import ReplyOptions
    from dsv4_patch.patches.frontend._chat import parsed_stream
    from dsv4_patch.patches.frontend._turn import Turn

    head = {
        "id": "chatcmpl-0123456789abcdef",
        "object": "chat.completion.chunk",
        "created": 1 << 31,
    }
    choices = (
        {
            "index": 0,
            "delta": {"content": text},
            "logprobs": None,
            "finish_reason": None,
            "token_ids": None,
        }
        for _, text in steps
    )
    lines = [
        f"data: {compact_json(head | {'model': 'v4', 'choices': [each]})}\n\n" for each in choices
    ]

    async def raw() -> AsyncGenerator[str, None]:
        for line in lines:
            yield line

    async def read() -> None:
        options = ReplyOptions(_CONTEXT, ("reasoning",))
        async for _ in parsed_stream(raw(), options, Turn(True, True, True)):
            pass

    return lambda: asyncio.run(read())


def _bare(file: str) -> dict[str, dict[str, float]]:
    import deepseek_recipe as recipe

    def ours(steps: Steps) -> Callable[[], object]:
        parser = ReplyParser(_CONTEXT)
        return lambda: all(parser.feed(text) or True for _, text in steps)

    def theirs(steps: Steps) -> Callable[[], object]:
        body: Any = _BODY
        request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
        generator = recipe.ChatCompletionRequest.chunk_generator(request, "id", "v4")
        processor = recipe.StreamProcessor(generator, request.parsing_options)
        processor.push(recipe.InferenceChunk.ready())
        chunk = recipe.InferenceChunk.text
        return lambda: all(processor.push(chunk(text, 1)) or True for _, text in steps)

    parsers = {"ours": ours, "recipe": theirs}
    return {
        name: {who: _microseconds(each, file, reply, 10_000) for who, each in parsers.items()}
        for name, reply in _REPLIES.items()
    }


if __name__ == "__main__":
    print(json.dumps({"served": _served, "bare": _bare}[sys.argv[1]](sys.argv[2])))

"""The API server's CPU time for a streamed reply, beside stock with its V3.2 parsers."""

from collections.abc import Iterator

from devkit.bench.figure import Figure
from devkit.bench.process import cpu_seconds
from devkit.image import temporary_image
from devkit.models import TINY_V4, write_model
from devkit.server import OVERLAY_ON, RC3_V4, V4_FLAGS, Server, serve
from devkit.stacks import RC3

_WORDS = 500
# One run can be a third off, so the servers take turns and the sums are compared.
_ROUNDS = 24
_TOOLS = [{"type": "function", "function": {"name": "write", "parameters": {"type": "object"}}}]
_REPLIES = {
    "reasoning and an answer": "{words}</think>{words}",
    "one long argument": (
        '</think>\n\n<｜DSML｜{block}>\n<｜DSML｜invoke name="write">\n'
        '<｜DSML｜parameter name="text" string="true">{words}{words}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜{block}>"
    ),
}
_STOCK_FLAGS = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "deepseek_v32"),
    *("--reasoning-parser", "deepseek_r1", "--chat-template", "{{ messages[0].content }}<think>"),
)


def measure() -> Iterator[Figure]:
    with temporary_image(RC3) as image:
        model = write_model(image.folder / "model", TINY_V4)
        small = ("--max-model-len", "8192")
        with (
            serve(image, model, (*small, *_STOCK_FLAGS), **RC3_V4) as stock,
            serve(image, model, (*small, *V4_FLAGS), **RC3_V4, **OVERLAY_ON) as patched,
        ):
            for name, reply in _REPLIES.items():
                theirs = ours = 0.0
                for _ in range(_ROUNDS):
                    theirs += _cpu_seconds(stock, reply, block="function_calls")
                    ours += _cpu_seconds(patched, reply, block="tool_calls")
                basis = f"{ours:.2f} s against {theirs:.2f} s for {2 * _WORDS * _ROUNDS} tokens"
                yield Figure(f"API server CPU, streaming {name}", ours / theirs, "x", 1.1, basis)


def _cpu_seconds(server: Server, reply: str, block: str) -> float:
    body = {
        "messages": [{"role": "user", "content": "Go on."}],
        "tools": _TOOLS,
        "stream": True,
        "chat_template_kwargs": {"thinking": True},
        "vllm_xargs": {"script": reply.format(words=" tide" * _WORDS, block=block)},
    }
    return cpu_seconds(server, body)

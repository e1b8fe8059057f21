"""Rehearsed answers to the questions of `dsv4-patch smoke`, in the model's raw format.

Like the model, they go by the prompt alone: they think only after the thinking cue, call only
tools that are listed, and carry on from a prefilled call.
"""

import json
import re

BLOCK_OPENING = "\n\n<｜DSML｜tool_calls>\n"
FALLBACK = "This server recites scripted replies: no model is running."
THOUGHT = "The script has an answer to this."
_RECITE = "Recite "
# No token of a script spans this character, which is not spoken.
TOKEN_BREAK = "\ue000"


def invoke(name, **arguments):
    parameters = "".join(
        f'<｜DSML｜parameter name="{key}" string="{str(isinstance(value, str)).lower()}">'
        f"{value if isinstance(value, str) else json.dumps(value)}</｜DSML｜parameter>\n"
        for key, value in arguments.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{parameters}</｜DSML｜invoke>\n'


def block(*invokes):
    return BLOCK_OPENING + "".join(invokes) + "</｜DSML｜tool_calls>"


def plain(text):
    """In a script, has the markers in `text` spelt in ordinary tokens."""
    return re.sub(
        "(｜DS)(ML｜)|(</?thi)(nk>)", lambda m: TOKEN_BREAK.join(filter(None, m.groups())), text
    )


def script_ids(script, encode):
    return [token for piece in script.split(TOKEN_BREAK) for token in encode(piece)]


def recite(script):
    """A question whose answer is `script`, for the APIs that pass no `vllm_xargs`."""
    return _RECITE + script.encode().hex()


def answer(prompt):
    history, _, begun = prompt.rpartition("<｜Assistant｜>")
    question = history.rpartition("<｜User｜>")[2]
    if question.startswith(_RECITE):
        return bytes.fromhex(question.removeprefix(_RECITE)).decode()
    if BLOCK_OPENING in begun:
        call = block(invoke("get_weather", city="Oslo"))
        return call.removeprefix(begun.removeprefix("</think>"))
    thought = f"{THOUGHT}</think>" if begun == "<think>" else ""
    return thought + _reply(question, has_tools="### Available Tool Schemas" in history)


def _reply(question, has_tools):
    if question.startswith("<tool_result>"):
        result = question.removeprefix("<tool_result>").partition("</tool_result>")[0]
        return f"The tool says: {result}"
    if "17 + 25" in question:
        return "42"
    if has_tools and "Book a table" in question:
        return block(invoke("book_table", zip_code="02134", guests=4, outdoor=True, dishes=["cod"]))
    cities = [city for city in ("Oslo", "Lima") if city in question]
    if has_tools and cities:
        return block(*(invoke("get_weather", city=city) for city in cities))
    return FALLBACK

"""Prepared answers to the questions of `dsv4-patch smoke`, in the model's raw output format.

An answer depends only on the prompt, as a real model's does. It has reasoning only if the prompt
ends in `<think>`, it calls only tools that the prompt lists, and it continues a prefilled call.
"""

import json
import re
from pathlib import Path

BLOCK_OPENING = "\n\n<｜DSML｜tool_calls>\n"
FALLBACK = "This server recites scripted replies: no model is running."
THOUGHT = "The script has an answer to this."
_RECITE = "Recite "
# In a script, this character forces a token boundary. It does not appear in the output.
TOKEN_BREAK = "\ue000"


def invoke(name, **arguments):
    """Returns the DSML text of one tool call."""
    parameters = "".join(
        f'<｜DSML｜parameter name="{key}" string="{str(isinstance(value, str)).lower()}">'
        f"{value if isinstance(value, str) else json.dumps(value)}</｜DSML｜parameter>\n"
        for key, value in arguments.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{parameters}</｜DSML｜invoke>\n'


def block(*invokes):
    """Returns the DSML block that holds these tool calls."""
    return BLOCK_OPENING + "".join(invokes) + "</｜DSML｜tool_calls>"


def plain(text):
    """Splits the markers in `text`, so that a script spells them with ordinary tokens."""
    return re.sub(
        "(｜DS)(ML｜)|(</?thi)(nk>)", lambda m: TOKEN_BREAK.join(filter(None, m.groups())), text
    )


def script_ids(script, encode):
    return [token for piece in script.split(TOKEN_BREAK) for token in encode(piece)]


def recite(script):
    """Returns a question whose answer is `script`. Use it where an API has no `vllm_xargs`."""
    return _RECITE + script.encode().hex()


def held(question, until, after_tokens=0):
    """Returns a question whose answer stops after so many tokens, until the file `until` exists."""
    return f"Hold after {after_tokens} until {until}<｜User｜>{question}"


def hold_in(prompt):
    found = re.search(r"Hold after (\d+) until ([^<]+)<", prompt)
    return found and (int(found[1]), Path(found[2]))


def answer(prompt):
    history, _, prefilled = prompt.rpartition("<｜Assistant｜>")
    question = history.rpartition("<｜User｜>")[2]
    if question.startswith(_RECITE):
        return bytes.fromhex(question.removeprefix(_RECITE)).decode()
    if BLOCK_OPENING in prefilled:
        call = block(invoke("get_weather", city="Oslo"))
        return call.removeprefix(prefilled.partition("</think>")[2])
    thought = f"{THOUGHT}</think>" if prefilled == "<think>" else ""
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

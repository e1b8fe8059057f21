"""Raw model outputs, and what each must parse to. The expected values are model-labelled."""

import json
from pathlib import Path

import pytest

CASES = [
    json.loads(line)
    for line in (Path(__file__).parents[1] / "data" / "dsml_cases.jsonl").read_bytes().splitlines()
]
each_case = pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])


def typed(value):
    """Makes JSON values compare by type too, as in Python 1 == 1.0 == True."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def tool(name, **properties):
    schemas = {key: {"type": s} if isinstance(s, str) else s for key, s in properties.items()}
    parameters = {"type": "object", "properties": schemas}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content="", *calls, **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def past_call(id_, name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": id_, "type": "function", "function": function}


def result(id_, content):
    return {"role": "tool", "tool_call_id": id_, "content": content}

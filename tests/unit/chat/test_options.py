"""Values that are of the right type, and would still stop the engine."""

import pytest

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import MAX_CHOICES, MAX_NESTING, check_options

VOCABULARY = 100


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


@pytest.mark.parametrize(
    ("name", "within", "beyond"),
    [
        ("n", MAX_CHOICES, MAX_CHOICES + 1),
        ("n", 1, 0),
        ("truncate_prompt_tokens", 1, 0),
        ("seed", 2**64 - 1, 2**64),
        ("seed", -(2**63), -(2**63) - 1),
        ("temperature", 1e300, float("inf")),
        ("prompt", [0, 99], [5, -1, 7]),
        ("prompt", [[99], [0]], [[0], [5, 100, 7]]),
        ("stop_token_ids", [99], [100]),
        ("logit_bias", {"7": 1}, {"seven": 1}),
        ("bad_words", [" a"], [" "]),
        ("stop", ["🌊"], ["\ud83c"]),
        ("vllm_xargs", nested(MAX_NESTING), nested(MAX_NESTING + 1)),
        ("structured_outputs", {"regex": "a"}, {"regex": ""}),
        ("structured_outputs", {"json_object": True}, {"whitespace_pattern": " "}),
        ("structured_outputs", {"regex": r"\u0000"}, {"regex": "\0"}),
        ("structured_outputs", {"json": r'{"pattern": "\\u0000"}'}, {"json": r'{"a": "\u0000"}'}),
        ("response_format", {"type": "json_object"}, {"type": "json_schema"}),
    ],
)
def test_each_limit_is_exact(name, within, beyond):
    check_options(Field({name: within}), VOCABULARY)
    with pytest.raises(RequestError, match=f"^{name}"):
        check_options(Field({name: beyond}), VOCABULARY)

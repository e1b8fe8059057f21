"""Reading a body, and the limits on what vllm then handles on its event loop."""

import json
import tracemalloc

import pytest

from devkit.bench.bodies import schema_with
from dsv4_patch.apis import body, grammar_size
from dsv4_patch.apis.body import read_body
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import MAX_CHOICES


def read(request):
    return read_body([json.dumps(request).encode()])


def format_of(schema):
    return {"response_format": {"json_schema": {"schema": schema}}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_may_be_split_into_chunks_anywhere(encoding):
    sent = '{"user": "潮🌊"}'.encode(encoding)
    assert read_body([bytes([each]) for each in sent]) == {"user": "潮🌊"}


@pytest.mark.parametrize(
    ("most", "make"),
    [
        (body.MAX_TOOLS, lambda n: {"tools": [{}] * n}),
        (body.MAX_TOOLS, lambda n: {"tools": [{"tools": [{}] * (n - 1)}]}),
        (body.MAX_TOOLS, lambda n: {"input": [{"type": "search", "tools": [{}] * (n - 1)}]}),
        (body.MAX_TOOL_VALUES, lambda n: {"tools": [[0] * (n - 3)]}),
        (body.MAX_OPTION_VALUES, lambda n: {"include": [0] * (n - 1)}),
        (body.MAX_PHRASES, lambda n: {"stop": ["a"] * n}),
        (body.MAX_PHRASE_CHARACTERS, lambda n: {"bad_words": ["a" * n]}),
        (body.MAX_BLANK_RUN, lambda n: {"prompt": " " * n}),
        (MAX_CHOICES, lambda n: {"prompt": ["a"] * n}),
        (MAX_CHOICES, lambda n: {"messages": [[]] * n}),
        (body.MAX_OPTION_VALUES, lambda n: {"model": "a" * 256 * (n - 1)}),
        (body.MAX_ID_CHARACTERS, lambda n: {"request_id": "a" * n}),
        (grammar_size.MAX_OBJECTS, lambda n: format_of([{}] * (n - 2))),
        (grammar_size.MAX_OPTIONAL_PROPERTIES, lambda n: format_of(schema_with(n))),
        (500, lambda n: {"structured_outputs": {"json": json.dumps([schema_with(n)] * 4)}}),
        (grammar_size.MAX_OPERATORS, lambda n: {"structured_outputs": {"regex": "a?" * n}}),
        (grammar_size.MAX_CHARACTERS, lambda n: {"text": {"": "a" * n}}),
    ],
)
def test_each_limit_is_exact(most, make):
    read(make(most))
    with pytest.raises(RequestError, match=r"at most|too large|must not"):
        read(make(most + 1))


def test_a_whole_vocabulary_of_ids_or_biases_fits():
    ids = list(range(129_280))
    read({"allowed_token_ids": ids, "logit_bias": dict.fromkeys(ids, -100), "prompt": [ids]})


def test_a_long_key_is_not_copied_for_each_value_under_it():
    tracemalloc.start()
    try:
        items = list(Field({"k" * 100_000: [0] * 1000})["k" * 100_000].items())
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1_000_000
    assert items[-1].path.endswith("k[999]")

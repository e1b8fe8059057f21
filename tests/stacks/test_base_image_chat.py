"""What only vllm 0.13.0 refuses, with and without the overlay."""

import pytest

from support.cases import tool
from support.launching import SMALL, STOCK, api
from support.requests import JSON_MODE, LARK, SERVER_ERRORS

NAMED = {"type": "function", "function": {"name": "f"}}


def test_stock_refuses_max_effort(stock):
    assert "reasoning_effort" in stock.refusal(reasoning_effort="max")


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_stock_refuses_a_forced_choice(stock, choice):
    assert "async scheduling" in stock.refusal(tools=[tool("f")], tool_choice=choice)


@pytest.mark.parametrize(
    "body",
    [JSON_MODE, {"frequency_penalty": 0.5}, {"presence_penalty": 0.5}, {"repetition_penalty": 1.1}],
    ids=lambda body: next(iter(body)),
)
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_what_async_drafts_cannot_do_is_refused_with_the_way_out(production, stock, body, stream):
    (name,) = body
    message = production.refusal(stream=stream, **body)
    assert message.startswith(name)
    assert "without --async-scheduling" in message
    assert "--async-scheduling" not in stock.refusal(**body)


@pytest.mark.parametrize(("field", "body"), SERVER_ERRORS, ids=[each for each, _ in SERVER_ERRORS])
def test_stock_answers_with_a_server_error(stock, field, body):
    assert stock.ask(**body).status_code == 500


@pytest.mark.slow
def test_on_stock_the_second_grammar_back_end_stops_the_engine(image, v4_with_template):
    with api(image, v4_with_template, SMALL, STOCK) as server:
        assert server.turn("{}", **JSON_MODE).content == "{}"
        assert server.ask("{}", **LARK).status_code == 500
        assert "EngineCore encountered a fatal error" in server.log.read_text()

"""What only vllm 0.13.0 refuses, with and without the overlay."""

import json

import pytest

from devkit.server import FORK, V4_FLAGS, mtp
from dsv4_twin.rehearsed import block, invoke, recite
from support.cases import tool
from support.launching import PATCHED, SMALL, STOCK, api, run_python, without
from support.requests import JSON_MODE, LARK, SERVER_ERRORS

NAMED = {"type": "function", "function": {"name": "f"}}


def test_stock_refuses_max_effort(stock):
    assert "reasoning_effort" in stock.refusal(reasoning_effort="max")


@pytest.mark.slow
@pytest.mark.verifies("reasoning-effort")
def test_run_batch_reads_max_effort_only_with_the_patch(image):
    source = """
        from vllm.entrypoints.openai.run_batch import BatchRequestInput

        body = {"messages": [], "reasoning_effort": "max"}
        line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
        try:
            print("read", BatchRequestInput.model_validate(line).body.reasoning_effort)
        except ValueError as error:
            print("refused", *error.errors()[0]["loc"])
    """
    assert "read max" in run_python(image, source, **PATCHED | FORK).stdout
    skipped = without("reasoning-effort") | FORK
    assert "refused body reasoning_effort" in run_python(image, source, **skipped).stdout


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_stock_refuses_a_forced_choice(stock, choice):
    assert "async scheduling" in stock.refusal(tools=[tool("f")], tool_choice=choice)


@pytest.mark.verifies("grammar-drafts")
def test_only_stock_refuses_a_grammar_with_async_drafts(production, stock):
    answer = '{"tide": "high", "at": [12, 0]}'
    assert production.turn(answer, **JSON_MODE).content == answer
    assert production.turn("No JSON here.", max_tokens=4, **JSON_MODE).content[0] == "{"
    assert "async scheduling" in stock.refusal(**JSON_MODE)


@pytest.mark.weekly
@pytest.mark.parametrize("variables", [PATCHED, without("grammar-drafts")], ids=["with", "without"])
def test_a_grammar_does_not_stop_a_decode_node_that_speculates(image, v4, variables):
    connector = {
        "kv_connector": "ShortOfBlocks",
        "kv_connector_module_path": "dsv4_twin.short_of_blocks",
        "kv_role": "kv_consumer",
    }
    flags = (*SMALL, *V4_FLAGS, *mtp(1), "--kv-transfer-config", json.dumps(connector))
    with api(image, v4, flags, variables) as server:
        is_served = server.ask("{}", **JSON_MODE).status_code == 200
        has_died = "assert accepted" in server.log.read_text()
    assert (is_served, has_died) == (variables is PATCHED, variables is not PATCHED)


@pytest.mark.parametrize("name", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
@pytest.mark.verifies("async-draft-limits")
def test_only_stock_refuses_penalties_with_async_drafts(production, stock, name):
    assert production.turn("served", **{name: 1.1}).content == "served"
    assert "async scheduling" in stock.refusal(**{name: 1.1})


@pytest.mark.parametrize(("field", "body"), SERVER_ERRORS, ids=[each for each, _ in SERVER_ERRORS])
def test_stock_answers_with_a_server_error(stock, field, body):
    assert stock.ask(**body).status_code == 500


@pytest.mark.slow
def test_on_stock_the_second_grammar_back_end_stops_the_engine(image, v4_with_template):
    with api(image, v4_with_template, SMALL, STOCK) as server:
        assert server.turn("{}", **JSON_MODE).content == "{}"
        assert server.ask("{}", **LARK).status_code == 500
        assert "EngineCore encountered a fatal error" in server.log.read_text()


def test_the_images_anthropic_client_runs_no_cut_off_call(image, production):
    """That client's tool runner ignores the stop reason, and completes the arguments."""
    source = """
        import sys
        import anthropic

        @anthropic.beta_tool
        def write(path: str, text: str = "") -> str:
            "Writes a file."
            print("wrote", repr(text))
            sys.exit()

        url, model, question, limit = sys.argv[1:]
        client = anthropic.Anthropic(
            base_url=url, api_key="-", http_client=anthropic.DefaultHttpxClient(trust_env=False)
        )
        client.beta.messages.tool_runner(
            model=model,
            max_tokens=int(limit),
            tools=[write],
            messages=[{"role": "user", "content": question}],
            stream=True,
        ).until_done()
    """
    question = recite(block(invoke("write", path="a.txt", text="word " * 50)))
    asked = (production.url, production.model, question)
    assert "wrote 'word word" in run_python(image, source, *asked, "200").stdout
    assert "wrote" not in run_python(image, source, *asked, "70").stdout

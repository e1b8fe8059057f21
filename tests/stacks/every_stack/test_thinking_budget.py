"""A thinking budget ends the reasoning, and the answer follows. test_sampling.py has the twin."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from devkit.server import V4_FLAGS
from dsv4_twin.rehearsed import block, invoke
from support.api import CHAT, Turn, message_of_400
from support.cases import assistant, tool, user
from support.field import field_requests
from support.launching import PATCHED, SMALL, api
from support.replies import read, said, tools_for
from support.three_apis import MESSAGES, RESPONSES, in_each_api, put, whole_and_streamed

THINK = {"chat_template_kwargs": {"thinking": True}}
WEATHER = tool("get_weather", city="string")
CALL = block(invoke("get_weather", city="Oslo"))
SCHEMA = {"type": "object", "properties": {"tide": {"enum": ["high"]}}, "required": ["tide"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "tide", "schema": SCHEMA}}


def thought(tokens):
    return " go" * tokens


def budget_of(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


@pytest.fixture(params=["production", "synchronous"])
def server(request, stack):
    return getattr(stack, request.param)


def test_the_request_from_the_field(production):
    ((path, body),) = field_requests(10)
    response = production.post(path, body | {"model": production.model})
    assert read(path, response).text == "x"
    assert response.json()["usage"]["completion_tokens_details"]["reasoning_tokens"] == 5


@pytest.mark.releases("<0.30.0rc1")
def test_on_stock_it_does_not_cap_thinking(stock):
    response = stock.ask(f"{thought(9)}</think>Done.", thinking_token_budget=2, **THINK)
    assert response.status_code == 400 or thought(8) in response.text


@in_each_api
@whole_and_streamed
@pytest.mark.parametrize(
    "budget",
    [budget_of(3), {"thinking": {"type": "enabled"}, "thinking_token_budget": 3}],
    ids=["anthropic", "vllm"],
)
def test_each_api_takes_both_fields(production, path, stream, budget):
    script, tools = f"{thought(20)}</think>Look.{CALL}", tools_for(path, WEATHER)
    reply = said(production, path, script, stream=stream, tools=tools, **budget)
    assert reply[:3] == (thought(3), "Look.", [{"city": "Oslo"}])


def test_it_is_exact_wherever_the_steps_and_the_models_own_end_fall(server):
    def ask(case):
        budget, own, per_step = case
        script = f"{thought(own)}</think> on on on on"
        options = {"thinking_token_budget": budget, "return_token_ids": True}
        (choice,) = server.ask(script, per_step, **options, **THINK).json()["choices"]
        message = choice["message"]
        return message["reasoning"] or "", message["content"], len(choice["token_ids"])

    cases = [
        (budget, own, per_step)
        for budget in (0, 1, 2, 7, 8, 9, 10)
        for own in {max(0, budget + past) for past in (-3, -2, -1, 0, 1, 9)}
        for per_step in (1, 4)
    ]
    with ThreadPoolExecutor(8) as pool:
        for case, reply in zip(cases, pool.map(ask, cases), strict=True):
            kept = min(case[:2])
            assert reply == (thought(kept), " on" * 4, kept + 6), case


@whole_and_streamed
def test_each_choice_has_its_own(server, stream):
    script = f"{thought(9)}</think>Done."
    turns = server.turns(script, n=3, stream=stream, **budget_of(4))
    assert turns == [Turn(thought(4), "Done.", [], "stop")] * 3


@pytest.mark.parametrize(("path", "budget"), [(CHAT, -1), (MESSAGES, 2**30), (RESPONSES, 99)])
def test_a_budget_that_is_not_reached_changes_nothing(production, path, budget):
    reply = said(production, path, f"{thought(9)}</think>Done.", **budget_of(budget))
    assert reply[:2] == (thought(9), "Done.")


@in_each_api
def test_without_thinking_it_does_nothing(production, path):
    assert said(production, path, thought(9), thinking_token_budget=0)[:2] == ("", thought(9))


def test_the_turn_replays_token_for_token(production):
    options = {"tools": [WEATHER], "return_token_ids": True, **budget_of(4)}
    first = production.ask(f"{thought(9)}</think>Done.", **options).json()
    (choice,) = first["choices"]
    turn = assistant(choice["message"]["content"], reasoning=choice["message"]["reasoning"])
    ids = production.prompt_ids(
        messages=[user("Hello"), turn, user("And?")], tools=[WEATHER], **THINK
    )
    generated = first["prompt_token_ids"] + choice["token_ids"]
    assert ids[: len(generated)] == generated


@in_each_api
def test_a_forced_call_follows_it(production, path):
    choice = {"type": "any"} if path == MESSAGES else "required"
    options = {"tools": tools_for(path, WEATHER), "tool_choice": choice, **budget_of(3)}
    reply = said(production, path, f"{thought(9)}</think>{CALL}", **options)
    assert reply[:3] == (thought(3), "", [{"city": "Oslo"}])
    assert (
        "No call" not in said(production, path, f"{thought(9)}</think>No call.", 12, **options).text
    )


def test_a_call_that_the_budget_cuts_stays_in_the_reasoning(production):
    draft = block(invoke("get_weather", city="Lima" + thought(50)))
    turn = production.turn(f"Hm.{draft}</think>{CALL}", tools=[WEATHER], **budget_of(60))
    assert "Lima go" in turn.reasoning
    assert (turn.arguments, turn.content) == ([{"city": "Oslo"}], None)


def test_a_format_binds_the_answer_after_it_and_its_neighbours_keep_theirs(server):
    def ask(budget):
        more = {"response_format": FORMAT} if budget % 3 else {}
        script = f"{thought(14)}</think>No JSON here."
        return server.turn(script, max_tokens=30, **more, **budget_of(budget))

    with ThreadPoolExecutor(8) as pool:
        for budget, turn in enumerate(pool.map(ask, range(16))):
            assert (turn.reasoning or "") == thought(min(budget, 14))
            assert turn.content.startswith("{" if budget % 3 else "No JSON here.")


@pytest.mark.parametrize(
    ("prompt", "script", "kept"),
    [
        ("a<think>", thought(9), 4),
        (f"a<think>{thought(3)}", thought(9), 1),
        (f"a<think>{thought(6)}", thought(9), 0),
        ("a", f"<think>{thought(9)}", 4),
        ("a", thought(9), 9),
    ],
)
def test_a_raw_prompts_own_reasoning_counts(production, prompt, script, kept):
    body = {
        "prompt": prompt,
        "thinking_token_budget": 4,
        "vllm_xargs": {"script": script + "</think>"},
    }
    (choice,) = production.post("/v1/completions", body).json()["choices"]
    assert choice["text"].removeprefix("<think>") == f"{thought(kept)}</think>"


@pytest.mark.parametrize(
    ("path", "bad"),
    [(CHAT, -2), (CHAT, "5"), (MESSAGES, 1.5), (MESSAGES, True), (RESPONSES, 2**40)],
)
def test_a_bad_budget_names_its_field(production, path, bad):
    for fields, name in (
        (budget_of(bad), "thinking.budget_tokens"),
        ({"thinking_token_budget": bad}, "thinking_token_budget"),
    ):
        assert name in message_of_400(put(production, path, "a", stream=True, **fields))


@whole_and_streamed
@pytest.mark.parametrize(
    "options",
    [{"allowed_token_ids": [300]}, {"bad_words": ["</think>"]}],
    ids=lambda options: next(iter(options)),
)
def test_an_option_that_forbids_the_closing_tag(production, options, stream):
    message = production.refusal(stream=stream, **options, **budget_of(4))
    assert "thinking_token_budget" in message
    assert next(iter(options)) in message


def test_a_beam_search_cannot_take_it(production):
    assert "use_beam_search" in production.refusal(use_beam_search=True, **budget_of(4))


def test_a_bad_budget_among_the_extra_args(production):
    for path in (CHAT, MESSAGES, RESPONSES):
        response = put(production, path, "a", vllm_xargs={"thinking_token_budget": "x"})
        assert "thinking_token_budget" in message_of_400(response)


@pytest.mark.weekly
@pytest.mark.releases(">=0.20.2rc1")
def test_the_operators_sentence_comes_before_the_tag(stack):
    tags = {"reasoning_start_str": "<think>", "reasoning_end_str": " Time is up.</think>"}
    flags = (*SMALL, *V4_FLAGS, *stack.mtp(3), "--reasoning-config", json.dumps(tags))
    with api(stack.image, stack.v4, flags, PATCHED) as server:
        turn = server.turn(f"{thought(30)}</think>Done.", **budget_of(6))
    assert (turn.reasoning, turn.content) == (f"{thought(6)} Time is up.", "Done.")


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": True, "thinking_budget": 4},
        {"reasoning": {"enabled": True, "max_tokens": 4}},
        {"reasoning": {"effort": "high", "max_tokens": 4}},
    ],
    ids=str,
)
def test_the_fields_of_qwen_and_openrouter(production, fields):
    turn = production.turn(f"{thought(30)}</think>Done.", chat_template_kwargs={}, **fields)
    assert (turn.reasoning, turn.content) == (thought(4), "Done.")

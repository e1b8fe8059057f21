"""The logic of scripts/clients. The clients themselves run only weekly."""

import json
import re

import pytest

from devkit.clients import page
from devkit.clients.losses import COMPACTS, OURS, Loss, losses
from devkit.clients.model import LEDGER_LINE, SUMMARY, Model, Prompt
from devkit.clients.recorder import Exchange
from devkit.clients.reply import Call, Reply
from devkit.clients.scenarios import SCENARIOS
from devkit.clients.selection import CLIENTS, select
from devkit.clients.trial import errors, unexcused
from devkit.clients.wire import request_parts
from devkit.clients.workspace import Workspace
from dsv4_patch.chat import Revision, encode, read_request

REPLY = Reply("Looking.", [Call("run", {"command": "ls", "seconds": 5.0})], "List them.\n")
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]


class Characters:
    def encode(self, text):
        return [ord(each) for each in text]

    def decode(self, ids):
        return "".join(map(chr, ids))


def chat(*more, system="Be brief.", question="Which files?", tools=TOOLS):
    first = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": [*first, *more], "tools": tools, "reasoning_effort": "high"}


def next_chat(reasoning=REPLY.reasoning, arguments=REPLY.calls[0].arguments, **changes):
    call = {"id": "a", "function": {"name": "run", "arguments": json.dumps(arguments)}}
    said = {
        "role": "assistant",
        "reasoning": reasoning,
        "content": "Looking.",
        "tool_calls": [call],
    }
    return chat(said, {"role": "tool", "tool_call_id": "a", "content": "a.txt"}, **changes)


def prompt_of(body):
    return encode(read_request(body), Revision.PREVIEW).text


def exchange(body, reply=REPLY, damage=("", "")):
    ids = Characters().encode(prompt_of(body).replace(*damage))
    return Exchange("/", json.dumps(body).encode(), 200, b"", ids, reply)


def causes(*later):
    return [loss.cause for loss in losses([exchange(chat()), *later], Characters())]


def test_a_faithful_client_loses_nothing_whatever_it_asks_on_the_side():
    title = exchange(chat(system="Write a title."), Reply("Files", is_aside=True))
    assert causes(title, Exchange("/", b"{}", 400), exchange(next_chat())) == []


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reasoning": ""}, "drops reasoning"),
        ({"reasoning": "List them."}, "changes reasoning"),
        ({"arguments": {"command": "ls", "seconds": 5}}, "changes arguments"),
        ({"arguments": {"seconds": 5.0, "command": "ls"}}, "changes arguments"),
        ({"arguments": {"command": "ls", "seconds": 5.0, "all": False}}, "changes arguments"),
        ({"system": "Be kind."}, "changes system text"),
        ({"question": "Which folders?"}, "changes a message"),
        ({"tools": [*TOOLS, {"type": "function", "function": {"name": "b"}}]}, "changes tools"),
    ],
)
def test_a_clients_rewriting_is_named(change, cause):
    assert causes(exchange(next_chat(**change))) == [cause]


def test_the_loss_counts_the_rest_of_the_prompt_and_the_reply():
    (loss,) = losses([exchange(chat()), exchange(next_chat(reasoning=""))], Characters())
    assert loss.tokens == len(f"{REPLY.script}<｜end▁of▁sentence｜>")


@pytest.mark.parametrize("damage", [("brief", "short"), ("<think>List", "List"), ("5.0", "5")])
def test_a_change_that_the_client_did_not_make_is_ours(damage):
    assert causes(exchange(next_chat(), damage=damage)) == [OURS]


def test_a_later_rewrite_of_the_client_does_not_hide_our_change():
    rewritten = next_chat(arguments={"command": "ls", "seconds": 5})
    assert causes(exchange(rewritten, damage=("<think>List", "List"))) == [OURS]


def test_compacting_excuses_only_what_the_client_has_changed():
    summary, shorter = Reply("Done.", is_summary=True), chat(question="Sum it up.")
    assert causes(exchange(shorter, summary)) == [COMPACTS]
    assert causes(exchange(shorter, summary, damage=("brief", "short"))) == [OURS]


def test_only_a_known_rewrite_is_excused():
    lost = [Loss(1, cause, "a", "b") for cause in (COMPACTS, "drops reasoning", OURS)]
    assert len(list(unexcused(lost, ()))) == 2
    assert list(unexcused(lost, ["drops reasoning"])) == [f"{OURS}: 'a' became 'b'"]


def test_an_error_fails_even_if_the_client_gets_over_it():
    exchanges = [Exchange("/", b"{}", status) for status in (200, 400, 500)]
    assert len(list(errors(exchanges, has_refusals=False))) == 2
    assert list(errors(exchanges, has_refusals=True)) == ["/ got a 500: "]


def test_the_three_apis_have_the_same_parts():
    arguments = dict(REPLY.calls[0].arguments)
    said = [
        {"type": "thinking", "thinking": REPLY.reasoning},
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "input": arguments},
    ]
    messages = {
        "system": [{"text": "x-anthropic-billing-header: 1"}, {"text": "Be brief."}],
        "tools": [*TOOLS, {"name": "later", "defer_loading": True}],
        "messages": [
            {"role": "user", "content": "Which files?"},
            {"role": "assistant", "content": said},
            {"role": "user", "content": [{"type": "tool_result", "content": "a.txt"}]},
        ],
    }
    responses = {
        "instructions": "Be brief.",
        "tools": TOOLS,
        "input": [
            {"role": "user", "content": "Which files?"},
            {"type": "reasoning", "summary": [{"text": REPLY.reasoning}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Looking."}]},
            {"type": "function_call", "arguments": json.dumps(arguments)},
            {"type": "function_call_output", "output": "a.txt"},
        ],
    }
    assert request_parts(messages) == request_parts(responses) == request_parts(next_chat())


def play(prompt):
    prompt = yield REPLY
    prompt.expect("a.txt", "the list")
    yield Reply("One.")


def answers(model, *bodies):
    return [model.answer(Prompt(prompt_of(body))) for body in bodies]


def test_asides_and_summaries_do_not_use_up_the_models_turns():
    model = Model(play, "run")
    asks = chat(question=f"{LEDGER_LINE}. Summarise that.")
    goes_on = next_chat(question=f"A summary: {SUMMARY}")
    goes_on["messages"][-1]["content"] += " summary.txt"
    replies = answers(model, chat(tools=[]), chat(), asks, goes_on)
    assert [reply.is_aside for reply in replies] == [True, False, False, False]
    assert SUMMARY in replies[2].text
    assert (replies[1], replies[3].text, model.failure) == (REPLY, "One.", None)


@pytest.mark.parametrize(
    ("bodies", "failure"),
    [
        ([chat(), chat()], "did not get the list"),
        ([chat() | {"reasoning_effort": "none"}], "thinking is off"),
        ([chat(), next_chat(), next_chat()], "went on after the last answer"),
    ],
)
def test_the_model_notices_a_conversation_that_goes_wrong(bodies, failure):
    model = Model(play, "run")
    answers(model, *bodies)
    assert failure in str(model.failure)


def test_a_client_inherits_no_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    shown = Workspace(tmp_path, page.WINDOW).run(["env"]).stdout
    assert f"HOME={tmp_path}/home" in shown
    assert "mine" not in shown


def test_clients_are_selected_with_the_scenarios_that_suit_them():
    trials = select(["--client=codex", "--client=litellm", "--scenario=mcp", "--scenario=schema"])
    assert [(client.name, scenario.name) for client, scenario in trials.trials] == [
        ("codex", "mcp"),
        ("litellm/chat", "schema"),
        ("litellm/messages", "schema"),
    ]
    with pytest.raises(SystemExit):
        select(["--client=codex", "--scenario=schema"])


def test_every_block_of_settings_on_the_page_is_run():
    headings = re.findall(r"(?m)^### (.+)", page.PAGE.read_text())
    assert set(headings) == {client.title for client in CLIENTS}
    for title in headings:
        assert page.MODEL in page.settings(title)
        assert str(page.WINDOW) not in page.settings(title, 32768)


def test_the_page_names_the_pinned_versions_and_every_scenario():
    text = page.PAGE.read_text()
    for client in CLIENTS:
        version = re.search(r"[\d.]+$", client.packages[0])[0]
        assert f"{client.title} {version}" in text
    for scenario in SCENARIOS:
        assert f"| `{scenario.name}` |" in text

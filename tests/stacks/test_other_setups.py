"""Other models, and the flags in other combinations."""

import json

import pytest

from devkit.models import TINY_LLAMA, write_model
from devkit.server import FORK, OVERLAY_ON, V4_FLAGS
from dsv4_twin.rehearsed import block, invoke
from support.api import Turn
from support.cases import tool, user
from support.launching import PATCHED, SMALL, api, run_python

TOOLS = [tool("tide", port="string")]
SAID = "Hm.</think>So" + block(invoke("tide", port="Hull"))
PARSED = Turn("Hm.", "So", [{"name": "tide", "arguments": '{"port": "Hull"}'}], "tool_calls")
THINK = {"chat_template_kwargs": {"thinking": True}}
V4_PROMPT = "<｜begin▁of▁sentence｜><｜User｜>Hello<｜Assistant｜></think>"


def test_another_model_keeps_its_template_its_text_and_its_limits(other_model):
    assert other_model.prompt(**THINK) == "user: Hello\nassistant:"
    assert other_model.turn(SAID, stream=True, **THINK) == Turn(content=SAID, finish="stop")
    assert "reasoning_effort" in other_model.refusal(reasoning_effort="max")


@pytest.mark.slow
def test_another_model_has_none_of_our_metrics(other_model):
    shown = other_model.get("/metrics").text
    assert "vllm:" in shown
    assert "dsv4_patch" not in shown


def test_another_model_answers_as_it_does_without_the_overlay(image, llama, other_model):
    def answers(server):
        bodies = (
            {},
            {"stream": True, "n": 2},
            {"thinking": {"type": "enabled"}, "reasoning_effort": "high"},
            {"messages": [{"role": "robot", "content": "<think>"}]},
            {"tools": TOOLS, "tool_choice": "none"},
            {"response_format": {"type": "text"}},
            {"top_logprobs": "five"},
        )
        for body in bodies:
            status = server.ask(SAID, **body).status_code
            yield server.turns(SAID, **body) if status == 200 else status
        yield server.prompt_ids(messages=[user("<think>")])

    with api(image, llama, SMALL, {}) as unpatched:
        assert list(answers(other_model)) == list(answers(unpatched))
        assert "dsv4-patch applied" not in unpatched.log.read_text()


@pytest.mark.slow
def test_the_flags_act_on_whatever_model_they_are_given(image, tmp_path):
    with api(image, write_model(tmp_path, TINY_LLAMA), (*SMALL, *V4_FLAGS), OVERLAY_ON) as server:
        assert server.prompt() == V4_PROMPT
        for stream in (False, True):
            assert server.turn(SAID, tools=TOOLS, stream=stream, **THINK) == PARSED


@pytest.mark.slow
def test_the_parsers_work_behind_a_jinja_template(image, v4):
    template = "{{ messages[-1].content }}{{ '<think>' if thinking else '</think>' }}"
    flags = (*SMALL, *V4_FLAGS[2:], "--chat-template", template)
    with api(image, v4, flags, PATCHED) as server:
        assert server.prompt(**THINK) == "Hello<think>"
        for stream in (False, True):
            assert server.turn(SAID, tools=TOOLS, stream=stream, **THINK) == PARSED
            assert server.turn("So", stream=stream) == Turn(content="So", finish="stop")
        assert server.turn("So", max_tokens=32_000).content == "So"
        overflow = server.ask(messages=[user(" a" * 9000)]).json()["error"]
        assert overflow["code"] == "context_length_exceeded"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "parser", "said"),
    [
        ("--reasoning-parser", "deepseek_v3", SAID),
        (
            "--tool-call-parser",
            "hermes",
            "Hm.</think>So<tool_call>\n"
            '{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>',
        ),
    ],
    ids=["reasoning", "tools"],
)
def test_either_parser_works_beside_another_of_vllms(image, v4, flag, parser, said):
    with api(image, v4, (*SMALL, *V4_FLAGS, flag, parser), PATCHED) as server:
        assert server.turn(said, tools=TOOLS, **THINK) == PARSED
        streamed = server.turn(said, tools=TOOLS, stream=True, **THINK)
        assert (streamed.reasoning, streamed.content) == ("Hm.", "So")
        assert [call["name"] for call in streamed.calls] == ["tide"]


@pytest.mark.slow
@pytest.mark.parametrize("skipped", ["", "offline-chat"])
@pytest.mark.verifies("offline-chat")
def test_offline_chat(image, v4, skipped):
    source = """
        import json, pickle, sys
        from vllm import LLM

        llm = LLM(
            sys.argv[1], tokenizer_mode="deepseek_v4", max_model_len=8192, enforce_eager=True,
            worker_cls="dsv4_twin.scripted_worker.ScriptedWorker",
        )
        messages = [{"role": "user", "content": "17 + 25 <think>"}]
        copy = pickle.loads(pickle.dumps(llm.get_tokenizer()))
        try:
            (output,) = llm.chat(messages)
            found = [output.outputs[0].text, output.prompt_token_ids]
        except ValueError as error:
            found = [str(error), None]
        print("found", json.dumps([*found, copy.apply_chat_template(messages)]))
    """
    done = run_python(image, source, v4, VLLM_ASCEND_DSV4_SKIP=skipped, **PATCHED, **FORK)
    text, ids, from_the_copy = json.loads(done.stdout.partition("found ")[2].splitlines()[0])
    if skipped:
        assert "chat template" in text
    else:
        assert (text, ids) == ("42", from_the_copy)
        assert 128821 not in ids

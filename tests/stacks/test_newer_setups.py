"""Other checkpoints, models and flags, on a release with a V4 front end of its own."""

import json

import pytest

from devkit.models import TINY_V4, write_model
from devkit.server import FORK, OVERLAY_ON, V4_FLAGS
from dsv4_twin.rehearsed import THOUGHT, block, invoke
from support.api import CHAT, Turn, events, message_of_400
from support.cases import tool, user
from support.launching import SMALL, api, run_python
from support.responses import send
from support.servers import Servers

pytestmark = pytest.mark.slow

THINK_OPEN = 128821
TOOLS = [tool("tide", port="string")]
SAID = "Hm.</think>So" + block(invoke("tide", port="Hull"))
PARSED = Turn("Hm.", "So", [{"name": "tide", "arguments": '{"port": "Hull"}'}], "tool_calls")


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    with Servers("vllm-0.36.0", tmp_path_factory.mktemp("newest")) as servers:
        yield servers


def test_offline_chat_other_checkpoints_and_the_rust_frontend(newest, tmp_path):
    """One process for all three, as importing vllm is most of the cost."""
    v41 = {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41"}
    configs = {"vision": {"vision_n_layers": 1}, "v41": v41}
    others = [write_model(tmp_path / name, TINY_V4 | each) for name, each in configs.items()]
    source = """
        import json, os, sys
        from vllm import LLM, EngineArgs
        from vllm.renderers import ChatParams, renderer_from_config

        text, *others = sys.argv[1:]
        messages = [{"role": "user", "content": "17 + 25 <think>"}]
        options = {"max_model_len": 8192, "enforce_eager": True, "tokenizer_mode": "deepseek_v4"}
        llm = LLM(text, worker_cls="dsv4_twin.scripted_worker.ScriptedWorker", **options)
        (output,) = llm.chat(messages, chat_template_kwargs={"thinking": False})
        found = [output.prompt_token_ids]
        for other in others:
            renderer = renderer_from_config(EngineArgs(other, **options).create_engine_config())
            params = ChatParams(chat_template_kwargs={"thinking": False})
            found.append(renderer.render_messages(messages, params)[1]["prompt_token_ids"])
        print("found", json.dumps([output.outputs[0].text, *found]))
        os.environ["VLLM_USE_RUST_FRONTEND"] = "1"
        EngineArgs(text, **options).create_engine_config()
    """
    shown = run_python(newest.image, source, newest.v4, *others, **OVERLAY_ON, **FORK).stdout
    before, _, after = shown.partition("\nfound ")
    answer, *prompts = json.loads(after.splitlines()[0])
    assert answer == "42"
    # Stock's encoder is the one that takes a typed marker for a real one.
    assert [THINK_OPEN in ids for ids in prompts] == [False, True, True]
    assert ["Rust frontend bypasses" in each for each in (before, after)] == [False, True]


def test_a_servers_default_loses_to_the_request_and_another_tool_parser_is_kept(newest):
    defaults = ("--default-chat-template-kwargs", '{"thinking": false}')
    flags = (*SMALL, *V4_FLAGS, "--tool-call-parser", "hermes", *defaults)
    hermes = (
        'Hm.</think>So<tool_call>\n{"name": "tide", "arguments": {"port": "Hull"}}\n</tool_call>'
    )
    with api(newest.image, newest.v4, flags, OVERLAY_ON) as server:
        assert server.turn(hermes, tools=TOOLS, reasoning_effort="low") == PARSED
        for switch, thought in (({}, None), ({"thinking": {"type": "enabled"}}, THOUGHT)):
            reply = server.post(CHAT, {"messages": [user("17 + 25")], **switch}).json()
            message = reply["choices"][0]["message"]
            assert (message["reasoning"], message["content"]) == (thought, "42")
        functions = [{"type": "function", **each["function"]} for each in TOOLS]
        for stream in (False, True):
            asked = {"tools": functions, "reasoning": {"effort": "low"}, "stream": stream}
            response = send(server, hermes, **asked)
            final = json.loads(events(response)[-1])["response"] if stream else response.json()
            assert (final["output"][-1]["name"], final["tools"]) == ("tide", functions)
        custom = [{"type": "custom", "name": "patch"}]
        assert "tools: must be functions" in message_of_400(send(server, tools=custom))


def test_another_model_is_served_as_by_stock_and_only_stock_warns_of_the_variable(newest, llama):
    def answers(server):
        message = {"model": server.model, "max_tokens": 9, "messages": [user("<think>")]}
        yield server.turn(SAID, stream=True)
        yield server.prompt_ids(messages=[user("<think>")])
        yield server.ask(reasoning_effort="ultra").status_code
        yield server.post("/v1/messages", message).json()["content"]
        yield server.post("/v1/responses", {"input": "Hello"}).json()["usage"]

    with (
        api(newest.image, llama, SMALL, OVERLAY_ON) as patched,
        api(newest.image, llama, SMALL, {"VLLM_ASCEND_APPLY_DSV4_PATCH": "0"}) as unpatched,
    ):
        assert list(answers(patched)) == list(answers(unpatched))
    logs = (server.log.read_text() for server in (patched, unpatched))
    assert ["detected: VLLM_ASCEND_APPLY_DSV4_PATCH" in log for log in logs] == [False, True]

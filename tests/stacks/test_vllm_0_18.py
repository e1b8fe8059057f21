"""The front end on vllm 0.18.0, which the older official image has.

That image's vllm-ascend was never published. Here the published 0.18.0 gets the two things in which
the image differs for the front end: a V4 model's name, and other classes under V4's three flags.
"""

import json
import shutil

import pytest

from devkit.models import TINY_LLAMA, write_model
from devkit.server import OVERLAY_ON, V4_FLAGS
from devkit.stacks import stack_sources
from dsv4_twin.rehearsed import block, invoke
from support.api import message_of_400
from support.cases import user
from support.launching import SMALL, api, states_in
from support.quoting import QUOTINGS, TOOLS
from support.responses import EVERY_KIND, answer_to, respond
from support.servers import PROBE_ON_REQUEST, Servers
from support.three_apis import RESPONSES, ending, in_each_api, put

pytestmark = pytest.mark.weekly

STACK = "0.18.0"
THINK_OPEN = 128821
REGISTERS_OTHERS = """
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import TokenizerRegistry
from vllm.tool_parsers import ToolParserManager

MODEL = "DeepseekV4ForCausalLM"
for register in (
    TokenizerRegistry.register,
    RENDERER_REGISTRY.register,
    ToolParserManager.register_lazy_module,
    ReasoningParserManager.register_lazy_module,
):
    register("deepseek_v4", __name__, "NotToBeLoaded")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    package = shutil.copytree(stack_sources(STACK)["vllm_ascend"], folder / "path/vllm_ascend")
    (package / "patch/platform/patch_deepseek_v4_agentic.py").write_text(REGISTERS_OTHERS)
    with (package / "patch/platform/__init__.py").open("a") as imports:
        imports.write("\nfrom . import patch_deepseek_v4_agentic\n")
    variables = OVERLAY_ON | {"VLLM_ASCEND_DSV4_SKIP": "engine", "PYTHONPATH": str(package.parent)}
    model, flags = write_model(folder / "model", TINY_LLAMA), (*SMALL, *V4_FLAGS, *PROBE_ON_REQUEST)
    with Servers(STACK, folder) as servers, api(servers.image, model, flags, variables) as server:
        yield server


def test_our_classes_serve_the_three_flags(server):
    (line,) = (each for each in server.log.read_text().splitlines() if "patch applied: " in each)
    added = {"tokenizer-mode", "added-renderer", "tool-parser", "reasoning-parser"}
    assert added <= states_in(line)["applied"]


@pytest.mark.parametrize("name", ["chat-completions", "messages-api", "responses-api"])
def test_each_api_passes_its_probe_and_fails_it_unpatched(server, name):
    report = server.get(f"/probe?patch={name}&also_without").json()
    assert (report["at_start"], report["with"]) == ("its probe has passed", None)
    assert report["without"]


def test_a_typed_marker_stays_text(server):
    asked = {"messages": [user("<think>")]}
    ids = server.prompt_ids(**asked)
    assert THINK_OPEN not in ids
    assert server.post("/tokenize", asked).json()["tokens"] == ids


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_quoted_call_stays_in_its_argument(server, stream):
    file = QUOTINGS["a file with a call"]
    turn = server.turn(file.script, tools=TOOLS, stream=stream)
    assert [(call["name"], json.loads(call["arguments"])) for call in turn.calls] == [*file.calls]


@in_each_api
def test_a_reply_is_cut_to_fit_and_an_overflow_is_recognised(server, path):
    assert sum(ending(path, put(server, path, " a" * 8183, 32_000))[:2]) == 8192
    assert "Counting stops early" in message_of_400(put(server, path, " a" * 9000, 32_000))


def test_the_input_of_a_response_is_counted(server):
    counted = server.post(f"{RESPONSES}/input_tokens", {"input": "Hi"}).json()
    assert counted["input_tokens"] == ending(RESPONSES, put(server, RESPONSES, "Hi")).prompt_tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_responses_has_kinds_of_tools_that_this_images_openai_package_lacks(server, stream):
    script = block(invoke("tool_search", query="cups"), invoke("shop__price", item="tea"))
    options = {"tools": EVERY_KIND, "stream": stream}
    options["reasoning"] = {"effort": "high", "summary": "auto"}
    first = respond(server, f"Hm.</think>{script}", **options)
    thought, search, price = first["output"]
    assert (thought["summary"][0]["text"], search["arguments"]) == ("Hm.", {"query": "cups"})
    assert (price["namespace"], first["tools"]) == ("shop", EVERY_KIND)
    items = [user("Go."), *first["output"], answer_to(search), answer_to(price)]
    late = {"script": "Hm.</think>" + block(invoke("late", item="cup"))}
    assert respond(server, input=items, vllm_xargs=late, **options)["output"][-1]["name"] == "late"

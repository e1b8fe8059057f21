"""The encoder against DeepSeek's own vectors and its own library."""

import json

import deepseek_recipe as recipe
import pytest

from devkit.models import tokenizer_file
from dsv4_patch.chat import Revision, encode, read_request
from dsv4_patch.chat.protocol import MARKERS
from dsv4_patch.chat.request import EFFORTS
from support import randomly
from support.cases import assistant, result, tool, user

TYPED = (*randomly.WORDS, *MARKERS, "<｜fim▁begin｜>", "<tool_result>")
TOOLS = [tool("tide", port="string", days="integer"), tool("wind", 城市="string")]
TOOLS[0]["function"] |= {"description": "When is </think> high water? 🌊", "strict": False}


@pytest.mark.parametrize(("number", "thinking"), [(1, True), (2, True), (3, True), (4, False)])
def test_official_vector(outside_data, number, thinking):
    folder = outside_data / "encoding_vectors"
    given = json.loads((folder / f"test_input_{number}.json").read_bytes())
    body = given if isinstance(given, dict) else {"messages": given}
    body["add_generation_prompt"] = body["messages"][-1]["role"] != "assistant"
    prompt = encode(read_request(body, {"thinking": thinking}), Revision.PREVIEW)
    assert prompt.text.encode() == (folder / f"test_output_{number}.txt").read_bytes()


@pytest.fixture(scope="module")
def reference():
    tokenizer = recipe.Tokenizer.from_file(str(tokenizer_file()))
    return recipe.DeepseekV4Encoding().with_tokenizer(tokenizer)


def test_random_conversations_match_deepseek_recipe(rng, reference, prompt_tokenizer):
    for _ in range(400):
        body = random_body(rng)
        options = recipe.ConversionOptions(default_thinking_mode=False)
        theirs = recipe.ChatCompletionRequest(body).convert(options).conversation

        ours = encode(read_request(body), Revision.JULY)

        assert ours.text == reference.render_conversation(theirs).prompt, body
        assert prompt_tokenizer.token_ids(ours) == reference.encode(theirs), body


def random_body(rng):
    """Makes a conversation without the cases in which docs/chat.md says that we differ."""
    messages = [{"role": "system", "content": content(rng)} for _ in range(rng.randint(0, 2))]
    for _ in range(rng.randint(1, 6)):
        messages += rng.choice((user_turn, user_turn, answer, calls_and_results))(rng)
    body = {"model": "DeepSeek-V4-Pro", "messages": messages}
    effort = rng.choice((None, None, "none", *EFFORTS))
    if effort:
        body["reasoning_effort"] = effort
    if rng.random() < 0.6:
        forced = [] if EFFORTS.get(effort) else ["required"]
        body |= {"tools": TOOLS, "tool_choice": rng.choice(["auto", "auto", "none", *forced])}
    elif rng.random() < 0.2:
        messages.append(user("in json"))
        body["response_format"] = {"type": "json_object"}
    elif rng.random() < 0.6 and not any(each["role"] == "tool" for each in messages):
        messages += [*user_turn(rng), {**answer(rng)[0], "prefix": True}]
    return body


def content(rng):
    if rng.random() < 0.8:
        return "a" + randomly.text(rng, TYPED)
    return [{"type": "text", "text": "b" + randomly.text(rng, TYPED)} for _ in range(2)]


def user_turn(rng):
    return [user(content(rng))]


def answer(rng):
    return [{"role": "assistant", "content": content(rng), "reasoning_content": reasoning(rng)}]


def reasoning(rng):
    return randomly.text(rng, TYPED, most=3)


def calls_and_results(rng):
    calls = []
    for index in range(rng.randint(1, 3)):
        arguments = json.dumps(randomly.json_object(rng, TYPED, least=1))
        function = {"name": "tide", "arguments": rng.choice((*8 * [arguments], "[1]", "{oops"))}
        calls.append({"id": f"{index}-{rng.random()}", "type": "function", "function": function})
    results = [result(call["id"], content(rng)) for call in rng.sample(calls, len(calls))]
    return [assistant(randomly.text(rng), *calls, reasoning_content=reasoning(rng)), *results]

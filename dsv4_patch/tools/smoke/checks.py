"""The questions that `dsv4-patch smoke` asks, and the answers that it expects."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from dsv4_patch.tools.smoke.client import Answer, Client, Refused, excerpt


def _tool(name: str, description: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


_TOOLS = [
    _tool("get_weather", "Get the weather in one city.", city={"type": "string"}),
    _tool(
        "book_table",
        "Book a restaurant table.",
        zip_code={"type": "string"},
        guests={"type": "integer"},
        outdoor={"type": "boolean"},
        dishes={"type": "array", "items": {"type": "string"}},
    ),
]
_SUM = "What is 17 + 25? Answer with the number only."
_TWO_CITIES = "Get the weather in Oslo and in Lima. Make both calls at once."
_BOOKING = "Book a table outdoors for 4 guests in zip code 02134. The only dish is cod."
_MARKUP = re.compile(r"｜DSML｜|</?think>|<｜[^｜<>]+｜>")


class CheckResult(NamedTuple):
    name: str
    passed: bool
    detail: str


class _Wrong(Exception):
    pass


def run_checks(client: Client) -> list[CheckResult]:
    session = _Session(client)
    checks: dict[str, Callable[[], str]] = {
        "non-thinking": session.non_thinking,
        "high effort": session.high_effort,
        "max effort": session.max_effort,
        "typed arguments": session.typed_arguments,
        "two calls": session.two_calls,
        "streamed calls": session.streamed_calls,
        "forced choice": session.forced_choice,
        "tool result": session.tool_result,
        "no leaked markup": session.no_leaked_markup,
    }
    results = []
    for name, check in checks.items():
        try:
            results.append(CheckResult(name, True, check()))
        except (_Wrong, Refused) as error:
            results.append(CheckResult(name, False, str(error)))
    return results


class _Session:
    """Runs the checks on one server. Each check returns what it saw, or raises."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._answers: list[Answer] = []
        self._high_effort_prompt_tokens = 0

    def non_thinking(self) -> str:
        answer = self._ask(_SUM)
        _expect(not answer.reasoning, "it reasoned with thinking off", answer.reasoning)
        _expect("42" in answer.content, "no 42 in the content", answer.content)
        return "an answer, and no reasoning"

    def high_effort(self) -> str:
        self._high_effort_prompt_tokens = self._think("high").prompt_tokens
        return "reasoning apart from the answer"

    def max_effort(self) -> str:
        added = self._think("max").prompt_tokens - self._high_effort_prompt_tokens
        _expect(added > 0, "max adds no effort text; prompt tokens over high", added)
        return f"its effort text adds {added} prompt tokens"

    def typed_arguments(self) -> str:
        arguments = _calls(self._ask(_BOOKING, tools=_TOOLS), "book_table")[0]
        types = {key: type(value) for key, value in arguments.items()}
        is_typed = types == {"zip_code": str, "guests": int, "outdoor": bool, "dishes": list}
        _expect(is_typed and arguments["zip_code"] == "02134", "wrong arguments", arguments)
        return "string, integer, boolean and array"

    def two_calls(self) -> str:
        _expect_both_cities(self._ask(_TWO_CITIES, tools=_TOOLS))
        return "both in one reply"

    def streamed_calls(self) -> str:
        answer = self._ask(_TWO_CITIES, tools=_TOOLS, stream=True, thinking=True)
        _expect_both_cities(answer)
        return f"two calls after thinking, in {answer.argument_pieces} pieces"

    def forced_choice(self) -> str:
        named = {"type": "function", "function": {"name": "get_weather"}}
        for choice in ("required", named):
            answer = self._ask(
                "Hello from Oslo!", tools=_TOOLS[:1], tool_choice=choice, thinking=True
            )
            # OpenAI ends a named call with "stop".
            arguments = _calls(answer, "get_weather", finishes=("tool_calls", "stop"))[0]
            _expect("city" in arguments, "no city in the forced call", arguments)
        return "required and named, with thinking on"

    def tool_result(self) -> str:
        function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
        call = {"id": "call_1", "type": "function", "function": function}
        answer = self._ask(
            "What is the temperature in Oslo?",
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call_1", "content": '{"celsius": 23}'},
            tools=_TOOLS,
        )
        _expect("23" in answer.content, "the answer does not use the result", answer.content)
        return "the answer uses it"

    def no_leaked_markup(self) -> str:
        _expect(bool(self._answers), "no reply to look at; replies", 0)
        for answer in self._answers:
            # Reasoning may quote the markup that the prompt shows it.
            for text in (answer.content, *(call["arguments"] for call in answer.calls.values())):
                if leak := _MARKUP.search(text):
                    raise _Wrong(f"markup in a reply: {excerpt(text[max(0, leak.start() - 20) :])}")
        return f"none in {len(self._answers)} replies"

    def _think(self, effort: str) -> Answer:
        answer = self._ask(_SUM, thinking=True, reasoning_effort=effort)
        _expect(bool(answer.reasoning), "no reasoning; the content is", answer.content)
        _expect("42" in answer.content, "no 42 in the content", answer.content)
        return answer

    def _ask(self, question: str, *later: Any, thinking: bool = False, **options: Any) -> Answer:
        body = {
            "messages": [{"role": "user", "content": question}, *later],
            "chat_template_kwargs": {"thinking": thinking},
            "temperature": 0,
            "max_tokens": 3072,
        }
        answer = self._client.chat(body | options)
        self._answers.append(answer)
        _expect(answer.finish_reason != "length", "it ran out of tokens", body["max_tokens"])
        return answer


def _expect(condition: bool, problem: str, seen: object) -> None:
    if not condition:
        raise _Wrong(f"{problem}: {excerpt(seen)}")


def _calls(answer: Answer, name: str, finishes: tuple[str, ...] = ("tool_calls",)) -> list[Any]:
    """Returns each call's arguments. All calls must be valid calls of the tool `name`."""
    calls = list(answer.calls.values())
    _expect(bool(calls), "no call; the content is", answer.content)
    _expect(all(call["name"] == name for call in calls), f"not a call of {name}", calls)
    _expect(len({call["id"] for call in calls} - {""}) == len(calls), "ids are not unique", calls)
    _expect(answer.finish_reason in finishes, "wrong finish reason", answer.finish_reason)
    try:
        arguments = [json.loads(call["arguments"]) for call in calls]
    except ValueError:
        raise _Wrong(f"arguments are not JSON: {excerpt(calls)}") from None
    _expect(all(isinstance(each, dict) for each in arguments), "not JSON objects", arguments)
    return arguments


def _expect_both_cities(answer: Answer) -> None:
    cities = sorted(str(each.get("city"))[:4] for each in _calls(answer, "get_weather"))
    _expect(cities == ["Lima", "Oslo"], "expected Lima and Oslo", cities)

"""A client that reads replies strictly, and apart from the product's own."""

import json
from dataclasses import dataclass, field
from functools import cached_property

import httpx

from support.cases import is_json, user

CHAT = "/v1/chat/completions"


@dataclass
class Turn:
    reasoning: str | None = None
    content: str | None = None
    calls: list = field(default_factory=list)
    finish: str | None = None
    deltas: list = field(default_factory=list, compare=False)

    @property
    def arguments(self):
        return [json.loads(call["arguments"]) for call in self.calls]

    @property
    def whole_calls(self):
        return [call for call in self.calls if is_json(call["arguments"])]

    def add(self, choice, reasoning_fields=("reasoning",)):
        assert self.finish is None, "a chunk came after the finish"
        part = choice.get("message") or choice["delta"]
        self.deltas.append(part)
        self.finish = choice["finish_reason"]
        assert len({part.get(name) for name in reasoning_fields}) == 1
        for name in ("reasoning", "content"):
            if part.get(name):
                setattr(self, name, (getattr(self, name) or "") + part[name])
        for piece in part.get("tool_calls") or ():
            if piece.get("id"):
                self.calls.append({"name": piece["function"]["name"], "arguments": ""})
            assert piece.get("index", len(self.calls) - 1) == len(self.calls) - 1
            self.calls[-1]["arguments"] += piece["function"].get("arguments", "")


class Api:
    reasoning_fields = ("reasoning",)

    def __init__(self, server):
        self.url, self.log = server.url, server.log
        fresh = httpx.Limits(max_keepalive_connections=0)
        self._http = httpx.Client(base_url=self.url, timeout=120, trust_env=False, limits=fresh)

    def post(self, path, body):
        # httpx's own encoder refuses what some tests mean to send.
        content = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Content-Type": "application/json"}
        return self._http.post(path, content=content, headers=headers)

    def stream(self, path, body):
        return self._http.stream("POST", path, json=body)

    def get(self, path):
        return self._http.get(path)

    @cached_property
    def model(self):
        return self.get("/v1/models").json()["data"][0]["id"]

    def ask(self, script=None, tokens_per_step=None, **body):
        extras = {"script": script, "tokens_per_step": tokens_per_step}
        # Releases differ in whether they think unasked.
        if not body.keys() & {"thinking", "reasoning_effort"}:
            body.setdefault("chat_template_kwargs", {"thinking": False})
        given = {key: value for key, value in extras.items() if value is not None}
        return self.post(CHAT, {"messages": [user("Hello")], "vllm_xargs": given, **body})

    def turns(self, *args, **body):
        response = self.ask(*args, **body)
        assert response.status_code == 200, response.text
        payloads = [response.text]
        if body.get("stream"):
            *payloads, done = events(response)
            assert done == "[DONE]"
        turns = [Turn() for _ in range(body.get("n", 1))]
        for payload in payloads:
            for choice in json.loads(payload)["choices"]:
                turns[choice["index"]].add(choice, self.reasoning_fields)
        return turns

    def turn(self, *args, **body):
        (only,) = self.turns(*args, **body)
        return only

    def prompt_ids(self, **body):
        """What the engine was given."""
        return self.ask("ok", return_token_ids=True, **body).json()["prompt_token_ids"]

    def prompt(self, **body):
        return self.post("/detokenize", {"tokens": self.prompt_ids(**body)}).json()["prompt"]

    def refusal(self, **body):
        return message_of_400(self.ask(**body))


def events(response):
    return [
        line[len("data: ") :] for line in response.text.split("\n") if line.startswith("data: ")
    ]


def message_of_400(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]

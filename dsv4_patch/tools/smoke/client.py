"""A small chat-completions client, since an image need not have a recent `openai`."""

import json
import re
from dataclasses import dataclass, field
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from dsv4_patch.chat.protocol import DSML

_V4_DSML_TOKEN = 128825
_PROBE_SECONDS = 15
_EXCERPT_LENGTH = 160


class Unusable(Exception):
    """There is no V4 server to check."""


class Refused(Exception):
    """The server answered, but with an error or with nonsense."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    # By index, each with an id, a name and arguments.
    calls: dict[int, dict[str, str]] = field(default_factory=dict)
    argument_pieces: int = 0
    finish_reason: str | None = None
    prompt_tokens: int = 0

    def add(self, response: Any) -> None:
        """Adds a whole response or one chunk of a stream."""
        if "error" in response:
            raise Refused(excerpt(response["error"]))
        self.prompt_tokens = (response.get("usage") or {}).get("prompt_tokens", self.prompt_tokens)
        for choice in response["choices"]:
            part = choice.get("message") or choice.get("delta") or {}
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            self.reasoning += part.get("reasoning") or part.get("reasoning_content") or ""
            self.content += part.get("content") or ""
            for position, piece in enumerate(part.get("tool_calls") or ()):
                blank = dict.fromkeys(("id", "name", "arguments"), "")
                call = self.calls.setdefault(piece.get("index", position), blank)
                function = piece.get("function") or {}
                call["id"] = piece.get("id") or call["id"]
                call["name"] += function.get("name") or ""
                call["arguments"] += function.get("arguments") or ""
                self.argument_pieces += bool(function.get("arguments"))


@dataclass
class Client:
    root: str
    api_key: str | None
    timeout: float
    model: str = ""
    context_limit: int | None = None
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def connect(cls, url: str, model: str | None, api_key: str | None, timeout: float) -> "Client":
        root = re.sub(
            r"(/v1(/chat/completions)?)?/*$", "", url if "://" in url else f"http://{url}"
        )
        if not root.startswith(("http://", "https://")):
            raise Unusable(f"{url} is not an HTTP address")
        client = cls(root, api_key, timeout)
        client.model = client._choose_model(model)
        client._check_tokenizer()
        return client

    def chat(self, body: dict[str, Any]) -> Answer:
        text = self.send("/v1/chat/completions", {"model": self.model, **body}, self.timeout)
        payloads = (
            re.findall(r"^data: ?(\{.*)", text, re.MULTILINE) if body.get("stream") else [text]
        )
        answer = Answer()
        try:
            for payload in payloads:
                answer.add(json.loads(payload))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Refused(f"not a chat completion: {excerpt(text)}") from None
        return answer

    def _choose_model(self, wanted: str | None) -> str:
        try:
            listing = json.loads(self.send("/v1/models", None, _PROBE_SECONDS))
            served = [str(model["id"]) for model in listing["data"]]
            first = served[0]
            self.context_limit = int(listing["data"][0].get("max_model_len") or 0) or None
        except (Refused, ValueError, LookupError, TypeError) as error:
            if isinstance(error, Refused) and error.status in (401, 403):
                raise Unusable(f"{self.root} wants a valid --api-key ({error})") from None
            if wanted:
                return wanted
            raise Unusable(
                f"{self.root} is not an OpenAI-compatible server: /v1/models lists no model. "
                "Behind a gateway, pass --model"
            ) from None
        if wanted and wanted not in served:
            raise Unusable(f"{self.root} does not serve {wanted}, only {excerpt(served)}")
        return wanted or first

    def _check_tokenizer(self) -> None:
        """Recognises V4 by a token id, since operators can give a model any name."""
        probe = {"model": self.model, "prompt": DSML, "add_special_tokens": False}
        try:
            tokens = json.loads(self.send("/tokenize", probe, _PROBE_SECONDS))["tokens"]
        except (Refused, ValueError, LookupError, TypeError):
            # Gateways do not pass /tokenize on. The checks will have to tell.
            return
        if tokens != [_V4_DSML_TOKEN]:
            raise Unusable(f"{excerpt(self.model)} is not DeepSeek-V4: it has another tokenizer")

    def send(self, path: str, body: dict[str, Any] | None, timeout: float) -> str:
        try:
            data = json.dumps(body).encode() if body else None
            request = Request(self.root + path, data, self.headers)
            request.add_header("Content-Type", "application/json")
            if self.api_key:
                request.add_unredirected_header("Authorization", f"Bearer {self.api_key}")
            # Images often set http_proxy, which cannot reach this machine's loopback.
            is_local = urlsplit(self.root).hostname in ("localhost", "127.0.0.1", "0.0.0.0", "::1")
            opener = build_opener(ProxyHandler({} if is_local else None))
            with opener.open(request, timeout=timeout) as response:
                return str(response.read(), errors="replace")
        except HTTPError as error:
            said = _error_message(str(error.read(), errors="replace"))
            raise Refused(f"HTTP {error.code}: {excerpt(said)}", error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            raise Unusable(f"no answer from {self.root}{path}: {excerpt(str(cause))}") from None


def excerpt(said: object) -> str:
    """Shortens what a server said to one line, with no terminal escapes."""
    text = repr(said)
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[:_EXCERPT_LENGTH]}..."


def _error_message(body: str) -> object:
    try:
        return json.loads(body)["error"]["message"]
    except (ValueError, LookupError, TypeError):
        return body

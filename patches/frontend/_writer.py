"""Writes one engine's prompts, for its checkpoint's revision and with its token cache."""

import os
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Protocol
from weakref import WeakValueDictionary

from dsv4_patch.chat import (
    Conversation,
    Prompt,
    PromptTokenizer,
    Revision,
    detect_revision,
    encode,
    read_request,
)
from dsv4_patch.chat.token_cache import DEFAULT_BYTES, TokenCache
from dsv4_patch.checkpoint.revision import REVISION_VARIABLE
from dsv4_patch.overlay.start_up import Refusal, logger
from dsv4_patch.patches._adapters.config import ModelConfig, VllmConfig
from dsv4_patch.patches._checkpoint import hub_download

# A model config cannot be hashed, so its id is the key. The writer keeps the config alive.
_WRITERS: WeakValueDictionary[int, "PromptWriter"] = WeakValueDictionary()


class _Engine(Protocol):
    model_config: ModelConfig


class PromptWriter:
    def __init__(self, tokenizer: Any, revision: Revision, thinks_by_default: bool = False) -> None:
        from tokenizers import Tokenizer

        self.revision = revision
        # With VLLM_USE_FASTOKENS the back end is not a real Tokenizer, so a real one is rebuilt.
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer = PromptTokenizer(backend, TokenCache(max_bytes=0))
        self._defaults = {"thinking": thinks_by_default}
        self._model_configs: list[ModelConfig] = []

    def serve(self, config: VllmConfig) -> None:
        """Makes this the writer that `writer_for` returns for an engine."""
        self._model_configs.append(config.model_config)
        _WRITERS[id(config.model_config)] = self
        cache = self.tokenizer.cache
        cache.max_bytes = DEFAULT_BYTES if may_cache_tokens(config) else 0
        state = "on" if cache.max_bytes else "off, as prefix caching is"
        logger.info("The DeepSeek-V4 token cache is %s", state)

    def defaults(self, from_the_server: Mapping[str, Any]) -> Mapping[str, Any]:
        """The server's template arguments, with our default for thinking unless they set one."""
        switches = ("thinking", "enable_thinking", "reasoning_effort")
        sets_thinking = any(from_the_server.get(name) is not None for name in switches)
        return from_the_server if sets_thinking else {**from_the_server, **self._defaults}

    def read(self, body: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Conversation:
        return read_request(body, self.defaults(defaults))

    def write(
        self, conversation: Conversation, limit: int | None = None, salt: object = None
    ) -> tuple[Prompt, list[int]]:
        """Returns the prompt and its token ids. `salt` may be any JSON value that a client sent."""
        _log_once(self.tokenizer.plain.library)
        prompt = encode(conversation, self.revision)
        return prompt, self.tokenizer.token_ids(prompt, limit, None if salt is None else repr(salt))


@lru_cache
def _log_once(library: str) -> None:
    logger.info("DeepSeek-V4 prompts are tokenised by %s", library)


def may_cache_tokens(config: VllmConfig) -> bool:
    """Whether the token cache may be on, which it is only where a prefix cache is.

    The timing of a hit in either cache reveals that someone has sent the same prompt before. A
    decode node reveals nothing new, since it gets each prompt just after a prefill node.
    """
    transfer = config.kv_transfer_config
    is_decode_node = transfer is not None and transfer.kv_role == "kv_consumer"
    return is_decode_node or bool(config.cache_config.enable_prefix_caching)


def forget_prompts(reset: Callable[..., Any], engine: _Engine, *args: Any, **kwargs: Any) -> Any:
    """Empties the token cache whenever the prefix cache is reset."""
    if writer := writer_for(engine.model_config):
        writer.tokenizer.cache.clear()
    return reset(engine, *args, **kwargs)


def writer_for(model_config: ModelConfig) -> PromptWriter | None:
    """The engine's writer, or None if vllm's own code writes its prompts."""
    return _WRITERS.get(id(model_config))


def revision_of(config: Mapping[str, Any], *folders: str, commit: str | None = None) -> Revision:
    """Detects and logs the revision, or stops the server if that is not possible."""
    setting, download = os.environ.get(REVISION_VARIABLE), hub_download(commit)
    try:
        revision, evidence = detect_revision(config, None, setting, folders, download)
    except ValueError as error:
        raise Refusal(str(error)) from None
    logger.info("DeepSeek-V4 prompts follow the %s revision (%s)", revision.value, evidence)
    return revision


def served_revision(model_config: ModelConfig, tokenizer: Any) -> Revision:
    config = model_config.hf_config.to_dict()
    # For a model on ModelScope, only the tokenizer knows the local folder.
    folders = (model_config.model, tokenizer.name_or_path)
    return revision_of(config, *folders, commit=model_config.revision)

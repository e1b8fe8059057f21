"""Writes one engine's prompts: it knows the checkpoint's revision and holds the token cache."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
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
from dsv4_patch.chat.revision import REVISION_VARIABLE, local_file
from dsv4_patch.chat.token_cache import DEFAULT_BYTES, TokenCache
from dsv4_patch.overlay.start_up import Refusal, logger

# By the id of a model config, which cannot be hashed. The writer keeps that id in use.
_WRITERS: WeakValueDictionary[int, "PromptWriter"] = WeakValueDictionary()


class PromptWriter:
    def __init__(self, tokenizer: Any, revision: Revision, thinks_by_default: bool = False) -> None:
        from tokenizers import Tokenizer

        self.revision = revision
        # With VLLM_USE_FASTOKENS the back end is a look-alike, which has no stages to share.
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.tokenizer = PromptTokenizer(backend, TokenCache(max_bytes=0))
        self._defaults = {"thinking": thinks_by_default}
        self._model_configs: list[Any] = []

    def serve(self, config: Any) -> None:
        """`config` is the engine's VllmConfig."""
        self._model_configs.append(config.model_config)
        _WRITERS[id(config.model_config)] = self
        cache = self.tokenizer.cache
        cache.max_bytes = DEFAULT_BYTES if may_cache_tokens(config) else 0
        state = "on" if cache.max_bytes else "off, as prefix caching is"
        logger.info("The DeepSeek-V4 token cache is %s", state)

    def defaults(self, from_the_server: Mapping[str, Any]) -> Mapping[str, Any]:
        switches = ("thinking", "enable_thinking", "reasoning_effort")
        has_a_say = any(from_the_server.get(name) is not None for name in switches)
        return from_the_server if has_a_say else {**from_the_server, **self._defaults}

    def read(self, body: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Conversation:
        return read_request(body, self.defaults(defaults))

    def write(
        self, conversation: Conversation, limit: int | None = None, salt: object = None
    ) -> tuple[Prompt, list[int]]:
        """Endpoints that do not declare `cache_salt` let any JSON through as one."""
        prompt = encode(conversation, self.revision)
        return prompt, self.tokenizer.token_ids(prompt, limit, None if salt is None else repr(salt))


def may_cache_tokens(config: Any) -> bool:
    """A hit tells that someone has sent this prompt, which only a prefix cache tells otherwise.

    A decode node gets each prompt just after a prefill node, whose settings decide what shows.
    """
    is_decode_node = getattr(config.kv_transfer_config, "kv_role", None) == "kv_consumer"
    return is_decode_node or bool(config.cache_config.enable_prefix_caching)


def forget_prompts(reset: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
    """The token cache is emptied along with the prefix cache."""
    if writer := writer_for(engine.model_config):
        writer.tokenizer.cache.clear()
    return reset(engine, *args, **kwargs)


def writer_for(model_config: Any) -> PromptWriter | None:
    """None where the prompts are stock's to write."""
    return _WRITERS.get(id(model_config))


def revision_of(config: Mapping[str, Any], *folders: str, commit: str | None = None) -> Revision:
    """For a ModelScope name only the tokenizer knows the local folder, so there may be two."""
    setting, read = os.environ.get(REVISION_VARIABLE), partial(checkpoint_file, commit=commit)
    try:
        revision, evidence = detect_revision(config, setting=setting, folders=folders, read=read)
    except ValueError as error:
        raise Refusal(str(error)) from None
    logger.info("DeepSeek-V4 prompts follow the %s revision (%s)", revision.value, evidence)
    return revision


def served_revision(model_config: Any, tokenizer: Any) -> Revision:
    config = model_config.hf_config.to_dict()
    folders = (model_config.model, tokenizer.name_or_path)
    return revision_of(config, *folders, commit=model_config.revision)


def checkpoint_file(model: str, name: str, commit: str | None = None) -> bytes | None:
    from vllm.transformers_utils.repo_utils import get_hf_file_bytes

    if Path(model).is_dir():
        return local_file(model, name)
    # The hub's errors for a missing file, a bad name or no network are all of these kinds.
    with suppress(OSError, ValueError):
        return get_hf_file_bytes(name, model, commit)  # type: ignore[no-any-return]
    return None

"""The checkpoint's own tokenizer, with V4's chat format in place of a template."""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from vllm.tokenizers.hf import CachedHfTokenizer
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from dsv4_patch.chat import Prompt, PromptTokenizer, Revision, detect_revision, encode, read_request
from dsv4_patch.chat.revision import REFERENCE_ENCODER, REVISION_VARIABLE
from dsv4_patch.overlay.launch import Refusal, logger


class V4Chat:
    """Mixed into the tokenizer's class and not wrapped around it, so that vllm still sees a fast
    tokenizer and keeps its fast detokenizer.
    """

    name_or_path: str
    backend_tokenizer: Any
    _stock: Any

    @staticmethod
    def from_pretrained(*args: Any, **kwargs: Any) -> "V4Chat":
        return _with_v4_chat(CachedHfTokenizer.from_pretrained(*args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_v4_chat, (self._stock,), {"revision": self.revision}

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer:
        return PromptTokenizer(self.backend_tokenizer)

    @cached_property
    def revision(self) -> Revision:
        """For a tokenizer that is used alone. An engine calls `use_checkpoint`."""
        config = _checkpoint_file("config.json", self.name_or_path, None)
        return self._detect(json.loads(config or b"{}"), self.name_or_path, None)

    def use_checkpoint(self, model_config: Any) -> None:
        try:
            config = model_config.hf_config.to_dict()
            self.revision = self._detect(config, model_config.model, model_config.revision)
            # Raises now, and not on every request, for a format that is not ours.
            self.revision.effort_text("high")
        except ValueError as error:
            raise Refusal(str(error)) from None

    def prompt_for(self, body: Mapping[str, Any]) -> Prompt:
        return encode(read_request(body), self.revision)

    def apply_chat_template(
        self, conversation: Any, tools: Any = None, *, tokenize: bool = True, **options: Any
    ) -> str | list[int]:
        body = {"messages": conversation, "tools": tools, "chat_template_kwargs": options}
        prompt = self.prompt_for(body)
        return self.prompt_tokenizer.token_ids(prompt) if tokenize else prompt.text

    def _detect(self, config: Mapping[str, Any], model: str, commit: str | None) -> Revision:
        # For a ModelScope name, only the tokenizer knows the local folder.
        source = _checkpoint_file(REFERENCE_ENCODER, model, commit) or _checkpoint_file(
            REFERENCE_ENCODER, self.name_or_path, commit
        )
        revision, evidence = detect_revision(config, source, os.environ.get(REVISION_VARIABLE))
        logger.info("DeepSeek-V4 prompts follow the %s revision (%s)", revision.value, evidence)
        return revision


def _with_v4_chat(stock: Any) -> V4Chat:
    tokenizer = copy.copy(stock)
    tokenizer.__class__ = type("DeepseekV4Tokenizer", (V4Chat, type(tokenizer)), {})
    tokenizer._stock = stock
    return tokenizer  # type: ignore[no-any-return]


def _checkpoint_file(name: str, model: str, commit: str | None) -> bytes | None:
    if Path(model).is_dir():
        path = Path(model, name)
        return path.read_bytes() if path.is_file() else None
    # The hub's errors for a missing file, a bad name or no network are all of these kinds.
    with suppress(OSError, ValueError):
        return get_hf_file_bytes(name, model, commit)  # type: ignore[no-any-return]
    return None

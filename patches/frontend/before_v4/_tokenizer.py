"""The checkpoint's own tokenizer, changed to use V4's chat format in place of a chat template."""

import copy
from functools import cached_property
from typing import Any

from vllm.tokenizers.hf import CachedHfTokenizer

from dsv4_patch.chat import Revision
from dsv4_patch.chat.revision import effort_text
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._checkpoint import config_in
from dsv4_patch.patches.frontend._writer import (
    PromptWriter,
    revision_of,
    served_revision,
    writer_for,
)


class V4Chat:
    """A mixin that adds V4's chat format to the class of a tokenizer.

    With a wrapper instead, vllm would not see a fast tokenizer, and would use its slow detokenizer.
    """

    name_or_path: str
    _stock: object

    @staticmethod
    def from_pretrained(*args: Any, **kwargs: Any) -> "V4Chat":
        return _with_v4_chat(CachedHfTokenizer.from_pretrained(*args, **kwargs))

    def __reduce__(self) -> tuple[object, ...]:
        return _with_v4_chat, (self._stock,), {"revision": self.revision}

    @cached_property
    def writer(self) -> PromptWriter:
        return PromptWriter(self, self.revision)

    @cached_property
    def revision(self) -> Revision:
        """The revision, if the tokenizer is used alone. An engine sets it in `use_checkpoint`."""
        return revision_of(config_in(self.name_or_path, None), self.name_or_path)

    def use_checkpoint(self, config: VllmConfig) -> None:
        if writer_for(config.model_config):
            return
        self.revision = self._supported(served_revision(config.model_config, self))
        self.writer.revision = self.revision
        self.writer.serve(config)

    def apply_chat_template(
        self, conversation: object, tools: object = None, *, tokenize: bool = True, **options: Any
    ) -> str | list[int]:
        body = {"messages": conversation, "tools": tools, "chat_template_kwargs": options}
        prompt, ids = self.writer.write(self.writer.read(body))
        return ids if tokenize else prompt.text

    @staticmethod
    def _supported(revision: Revision) -> Revision:
        """Refuses V4.1. We cannot write its prompts, and neither can this vllm."""
        try:
            effort_text(revision, "high")
        except ValueError as error:
            raise Refusal(str(error)) from None
        return revision


def _with_v4_chat(stock: Any) -> V4Chat:
    tokenizer = copy.copy(stock)
    tokenizer.__class__ = type("DeepseekV4Tokenizer", (V4Chat, type(tokenizer)), {})
    tokenizer._stock = stock
    return tokenizer  # type: ignore[no-any-return]

"""The checkpoint's own tokenizer, with V4's chat format in place of a template."""

import copy
import json
from functools import cached_property
from typing import Any

from vllm.tokenizers.hf import CachedHfTokenizer

from dsv4_patch.chat import Revision
from dsv4_patch.overlay.start_up import Refusal
from dsv4_patch.patches.frontend._writer import (
    PromptWriter,
    checkpoint_file,
    revision_of,
    served_revision,
)


class V4Chat:
    """Mixed into the tokenizer's class and not wrapped around it, so that vllm still sees a fast
    tokenizer and keeps its fast detokenizer.
    """

    name_or_path: str
    _stock: Any

    @staticmethod
    def from_pretrained(*args: Any, **kwargs: Any) -> "V4Chat":
        return _with_v4_chat(CachedHfTokenizer.from_pretrained(*args, **kwargs))

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_v4_chat, (self._stock,), {"revision": self.revision}

    @cached_property
    def writer(self) -> PromptWriter:
        return PromptWriter(self, self.revision)

    @cached_property
    def revision(self) -> Revision:
        """For a tokenizer that is used alone. An engine calls `use_checkpoint`."""
        config = checkpoint_file(self.name_or_path, "config.json")
        return revision_of(json.loads(config or b"{}"), self.name_or_path)

    def use_checkpoint(self, config: Any) -> None:
        self.revision = self._writable(served_revision(config.model_config, self))
        self.writer.revision = self.revision
        self.writer.serve(config)

    def apply_chat_template(
        self, conversation: Any, tools: Any = None, *, tokenize: bool = True, **options: Any
    ) -> str | list[int]:
        body = {"messages": conversation, "tools": tools, "chat_template_kwargs": options}
        prompt, ids = self.writer.write(self.writer.read(body))
        return ids if tokenize else prompt.text

    @staticmethod
    def _writable(revision: Revision) -> Revision:
        """This release has no encoder of its own to leave another format to."""
        try:
            revision.effort_text("high")
        except ValueError as error:
            raise Refusal(str(error)) from None
        return revision


def _with_v4_chat(stock: Any) -> V4Chat:
    tokenizer = copy.copy(stock)
    tokenizer.__class__ = type("DeepseekV4Tokenizer", (V4Chat, type(tokenizer)), {})
    tokenizer._stock = stock
    return tokenizer  # type: ignore[no-any-return]

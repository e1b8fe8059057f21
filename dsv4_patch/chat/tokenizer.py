"""The parts of a tokenizer that reading a reply needs."""

from collections.abc import Sequence
from typing import Any, Protocol


class Tokenizer(Protocol):
    """A tokenizer from either `tokenizers` or `transformers`."""

    def encode(self, text: str, /, *, add_special_tokens: bool) -> Any:
        """Returns an `Encoding` in `tokenizers`, and a list of ids in `transformers`."""

    def decode(self, ids: Sequence[int], /, *, skip_special_tokens: bool = ...) -> str: ...


class HfTokenizer(Tokenizer, Protocol):
    """A tokenizer from `transformers`, which is the kind that vllm uses."""

    eos_token_id: int

    def __len__(self) -> int: ...

    def get_vocab(self) -> dict[str, int]: ...

    def convert_tokens_to_ids(self, tokens: list[str]) -> list[int]: ...

"""LongCat-Flash-Lite's input: the mean of a token's embedding and its n-gram embeddings."""

from typing import Protocol

import torch
from torch import Tensor

from dsv4_patch.models.longcat.ngram_ids import NgramConfig, NgramIds


class NgramTables(Protocol):
    """The embedding's weights, under the names that vllm gives them."""

    word_embeddings: torch.nn.Module
    # All the n-gram tables, end to end.
    oe_embedder: torch.nn.Module
    # One projection per table: [tables, table width, hidden size].
    oe_projection: torch.nn.Parameter
    num_embedders: int


class NgramEmbedder:
    """Embeds a step's tokens. Call `ids.update` before each step."""

    def __init__(self, config: NgramConfig, tables: NgramTables, max_tokens: int) -> None:
        self.ids = NgramIds(config, max_tokens, tables.oe_projection.device)
        self._tables = tables
        self._weights = tables.oe_embedder.weight, tables.oe_projection
        # Piecewise graphs begin after the embedding, so its result must stay at one address.
        self._embedded = tables.oe_projection.new_zeros(max_tokens, config.hidden_size)

    def embed(self, input_ids: Tensor) -> Tensor:
        tables = self._tables
        entries = tables.oe_embedder(self.ids.buffer[: len(input_ids)])
        # With the tables' entries side by side, one matmul projects and sums them all.
        projected = entries.flatten(1) @ tables.oe_projection.flatten(0, 1)
        mean = (tables.word_embeddings(input_ids) + projected) / (1 + tables.num_embedders)
        return self._embedded[: len(mean)].copy_(mean)

    def restore_parameters(self) -> None:
        """Puts the tables' original parameters back, so that weights can be loaded into them.

        Before a reload, vllm swaps in empty parameters. What its loader wrote there would be lost.
        """
        self._tables.oe_embedder.weight, self._tables.oe_projection = self._weights

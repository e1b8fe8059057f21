"""vllm's LongCat-Flash-Lite, fed by `NgramIds`."""

from copy import copy
from typing import Any

import torch

from dsv4_patch.models.longcat.ngram_ids import NgramIds, Span


def on_the_v1_runner(stock: type) -> type:
    class LongcatFlashNgramForCausalLM(stock):  # type: ignore[misc]
        def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
            super().__init__(vllm_config=_claiming_v2(vllm_config), prefix=prefix)
            self.ngram_ids = None
            # Only the first pipeline rank embeds.
            if (tables := self.model.ngram_embeddings) is not None:
                most = vllm_config.scheduler_config.max_num_batched_tokens
                self.ngram_ids = NgramIds(self.config, most, tables.oe_projection.device)
                # Piecewise graphs begin after the embedding, and read this very memory.
                self._embedded = tables.oe_projection.new_zeros(most, self.config.hidden_size)
                self._weights = [tables.oe_embedder.weight, tables.oe_projection]

        def forward(
            self,
            input_ids: torch.Tensor,
            positions: torch.Tensor,
            intermediate_tensors: Any = None,
            inputs_embeds: torch.Tensor | None = None,
        ) -> Any:
            if self.ngram_ids is not None:
                tables = self.model.ngram_embeddings
                found = tables.oe_embedder(self.ngram_ids.ids[: len(input_ids)])
                # Side by side, the tables' projections and their sum are one product.
                projected = found.flatten(1) @ tables.oe_projection.flatten(0, 1)
                mean = (tables.word_embeddings(input_ids) + projected) / (1 + tables.num_embedders)
                inputs_embeds = self._embedded[: len(mean)].copy_(mean)
            return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

        def load_weights(self, weights: Any) -> Any:
            if self.ngram_ids is None:
                weights = (each for each in weights if ".ngram_embeddings." not in each[0])
            else:
                # A reload puts empty parameters in place, and loses what stock writes to them.
                tables = self.model.ngram_embeddings
                tables.oe_embedder.weight, tables.oe_projection = self._weights
            return super().load_weights(weights)

    return LongcatFlashNgramForCausalLM


def prepare_step(runner: Any, step: Any) -> None:
    if (ids := runner.get_model().ngram_ids) is None:
        return
    batch, cached = runner.input_batch, step.scheduled_cached_reqs
    continuing = set(cached.req_ids) - cached.resumed_req_ids
    spans = [
        Span(
            request,
            step.num_scheduled_tokens[request],
            batch.token_ids_cpu[row, : batch.num_computed_tokens_cpu[row]],
            request in continuing,
        )
        for row, request in enumerate(batch.req_ids)
    ]
    ids.update(spans, runner.input_ids.gpu, runner.positions)


def _claiming_v2(config: Any) -> Any:
    """Stock's constructor asks, and nothing that it builds does."""
    claiming = copy(config)
    claiming.__class__ = type(type(config).__name__, (type(config),), {"use_v2_model_runner": True})
    return claiming

"""Runs vllm's LongCat-Flash-Lite on the V1 model runner, with our own n-gram embedding."""

from collections.abc import Iterable
from copy import copy
from typing import Protocol

from torch import Tensor

from dsv4_patch.models.longcat.embedding import NgramEmbedder
from dsv4_patch.models.longcat.ngram_ids import RequestTokens
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.runner import V1ModelRunner
from dsv4_patch.patches._adapters.scheduler import SchedulerOutput


class LiteRunner(V1ModelRunner, Protocol):
    """The runner of vllm-ascend 0.26.0rc1, the one release on which Lite runs."""

    positions: Tensor


def for_the_v1_runner(stock: type) -> type:
    """Returns a subclass of vllm's model that embeds its input itself."""

    class LongcatFlashNgramForCausalLM(stock):  # type: ignore[misc]
        def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
            super().__init__(vllm_config=_claiming_the_v2_runner(vllm_config), prefix=prefix)
            self.ngram_embedder = None
            # Only the first pipeline rank has the tables.
            if (tables := self.model.ngram_embeddings) is not None:
                max_tokens = vllm_config.scheduler_config.max_num_batched_tokens
                self.ngram_embedder = NgramEmbedder(self.config, tables, max_tokens)

        def forward(
            self,
            input_ids: Tensor,
            positions: Tensor,
            intermediate_tensors: object = None,
            inputs_embeds: Tensor | None = None,
        ) -> object:
            if self.ngram_embedder is not None:
                inputs_embeds = self.ngram_embedder.embed(input_ids)
            return self.model(input_ids, positions, intermediate_tensors, inputs_embeds)

        def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> object:
            if self.ngram_embedder is None:
                weights = (each for each in weights if ".ngram_embeddings." not in each[0])
            else:
                self.ngram_embedder.restore_parameters()
            return super().load_weights(weights)

    return LongcatFlashNgramForCausalLM


def update_ngram_ids(runner: LiteRunner, step: SchedulerOutput) -> None:
    if (embedder := runner.get_model().ngram_embedder) is None:
        return
    batch, cached = runner.input_batch, step.scheduled_cached_reqs
    continuing = set(cached.req_ids) - cached.resumed_req_ids
    requests = [
        RequestTokens(
            request_id,
            step.num_scheduled_tokens[request_id],
            batch.token_ids_cpu[row, : batch.num_computed_tokens_cpu[row]],
            request_id in continuing,
        )
        for row, request_id in enumerate(batch.req_ids)
    ]
    embedder.ids.update(requests, runner.input_ids.gpu, runner.positions)


def _claiming_the_v2_runner(config: VllmConfig) -> VllmConfig:
    """Returns a copy of the config whose `use_v2_model_runner` is true.

    vllm's constructor raises otherwise. None of the layers that it builds reads the property.
    """
    claiming = copy(config)
    claiming.__class__ = type(type(config).__name__, (type(config),), {"use_v2_model_runner": True})
    return claiming

"""The worker, its model runner and the runner's batch.

vllm has two model runners. V1 is the default up to vllm-ascend 0.30.0rc2, and 0.35.0rc1 has only
V2. `ModelRunner` is what both have.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard

from dsv4_patch.patches._adapters.config import (
    CompilationConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)

if TYPE_CHECKING:
    import numpy
    import torch


class CpuGpuBuffer(Protocol):
    """A tensor on the device, and its copy on the host as a numpy array."""

    gpu: torch.Tensor
    np: numpy.ndarray


class BlockTable(Protocol):
    """The block table of one KV cache group."""

    slot_mapping: CpuGpuBuffer


class MultiGroupBlockTable(Protocol):
    block_tables: Sequence[BlockTable]


class InputBatch(Protocol):
    """The V1 runner's batch. Each array has one row per request, in the order of `req_ids`."""

    req_ids: list[str]
    num_reqs: int
    vocab_size: int
    token_ids_cpu: numpy.ndarray
    num_computed_tokens_cpu: numpy.ndarray
    num_tokens_no_spec: numpy.ndarray
    block_table: MultiGroupBlockTable


class ModelRunner(Protocol):
    vllm_config: VllmConfig
    model_config: ModelConfig
    scheduler_config: SchedulerConfig
    parallel_config: ParallelConfig
    compilation_config: CompilationConfig
    speculative_config: SpeculativeConfig | None
    device: torch.device
    dtype: torch.dtype
    max_num_reqs: int
    # The model, which may be inside a wrapper that replays graphs. `get_model` unwraps it.
    model: torch.nn.Module

    def get_model(self) -> torch.nn.Module: ...


class V1ModelRunner(ModelRunner, Protocol):
    """vllm-ascend's `worker.model_runner_v1.NPUModelRunner`."""

    input_batch: InputBatch
    input_ids: CpuGpuBuffer
    block_size: int
    # The most tokens that a request has in a decode step: one, plus the speculative tokens.
    decode_threshold: int
    use_async_scheduling: bool


class Worker(Protocol):
    """vllm-ascend's `NPUWorker`."""

    vllm_config: VllmConfig
    rank: int
    model_runner: ModelRunner


def is_ascend_worker(worker: object) -> TypeGuard[Worker]:
    """Whether this is vllm-ascend's worker or a subclass. `--worker-cls` can name any other."""
    module = sys.modules.get("vllm_ascend.worker.worker")
    return module is not None and isinstance(worker, module.NPUWorker)


def is_v1_runner(runner: ModelRunner) -> TypeGuard[V1ModelRunner]:
    """Whether this is the V1 runner.

    Both classes are called `NPUModelRunner`, and both can have an `input_batch`. Only V1 has this
    method, on every release.
    """
    return hasattr(runner, "_update_states")


def is_v2_runner(runner: ModelRunner) -> bool:
    """Whether this is the V2 runner. A runner that is neither counts as unknown."""
    return any(
        each.__module__ == "vllm.v1.worker.gpu.model_runner" for each in type(runner).__mro__
    )


def proposer_of(runner: ModelRunner) -> object | None:
    """Returns the V1 runner's proposer, or None if it has none.

    It has none without speculative decoding, and on each pipeline rank except the last. The V2
    runner has no `drafter`.
    """
    return getattr(runner, "drafter", None)


def draft_model(runner: ModelRunner) -> torch.nn.Module | None:
    """Returns the V1 runner's draft model, or None. An n-gram proposer has no `model`."""
    return getattr(proposer_of(runner), "model", None)

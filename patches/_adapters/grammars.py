"""The objects of vllm's engine core that compile and apply grammars for structured outputs."""

import copy
from typing import Protocol, cast

from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.config import StructuredOutputsConfig, VllmConfig
from dsv4_patch.patches._adapters.sampling_params import StructuredOutputs
from dsv4_patch.patches._adapters.scheduler import Request, RequestSamplingParams


class GrammarManager(Protocol):
    """vllm's StructuredOutputManager."""

    vllm_config: VllmConfig
    tokenizer: HfTokenizer
    backend: object


class GrammarEngine(Protocol):
    """vllm's EngineCore."""

    structured_output_manager: GrammarManager


class GrammarState(Protocol):
    reasoning_ended: bool | None


class GrammarParams(RequestSamplingParams, Protocol):
    structured_outputs: StructuredOutputs


class GrammarRequest(Request, Protocol):
    """A request in the engine core, with the fields that concern its grammar."""

    sampling_params: GrammarParams
    structured_output_request: GrammarState


class _GrammarConfig(StructuredOutputsConfig, Protocol):
    enable_in_reasoning: bool


def waits_for_reasoning(config: StructuredOutputsConfig) -> bool:
    """Whether the server applies a grammar only after the reasoning has ended."""
    return bool(config.reasoning_parser) and not cast(_GrammarConfig, config).enable_in_reasoning


def without_backend(manager: GrammarManager) -> GrammarManager:
    """Returns a copy of the manager, which will make the back end that its first request needs.

    vllm 0.33.0 and 0.34.0 also keep the name of the back end, and reject a request for another.
    """
    fresh = copy.copy(manager)
    vars(fresh).update(backend=None, backend_name=None)
    forget_first_backend(fresh)
    return fresh


def forget_first_backend(holder: StructuredOutputsConfig | GrammarManager) -> None:
    """Removes vllm-ascend's note of the first grammar back end that a request used.

    From 0.23.0, vllm-ascend keeps this note on the config and on the manager. It then rejects
    every request that needs another back end.
    """
    vars(holder).pop("_vllm_ascend_structured_output_backend", None)

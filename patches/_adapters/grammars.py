"""The objects of vllm's engine core that compile and apply grammars for structured outputs."""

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


def forget_first_backend(holder: StructuredOutputsConfig | GrammarManager) -> None:
    """Removes vllm-ascend's note of the first grammar back end that a request used.

    From 0.23.0, vllm-ascend keeps this note on the config and on the manager. It then rejects
    every request that needs another back end.
    """
    vars(holder).pop("_vllm_ascend_structured_output_backend", None)

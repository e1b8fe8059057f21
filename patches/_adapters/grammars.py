"""The objects of vllm's engine core that compile and apply grammars for structured outputs."""

import copy
import os
from collections.abc import Mapping
from enum import IntEnum
from typing import Protocol, cast

from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.api_requests import ToolRequest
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


class Strictness(IntEnum):
    """Which requests get a grammar for the whole of their calls."""

    NONE = -1
    # Those with a strict tool.
    ASKED = 0
    # All, and only a strict tool's arguments are held to its schema.
    CALLS = 1
    ALL = 2


def strictness_of(parser_class: type | None) -> Strictness:
    """Reads `--tool-strict-level`, which the newest releases keep on their parser's class.

    The variable's default differs by release, so it counts only where the operator has set it.
    """
    if os.environ.get("VLLM_ENFORCE_STRICT_TOOL_CALLING", "1").lower() not in ("1", "true"):
        return Strictness.NONE
    return Strictness(getattr(parser_class, "tool_strict_level", None) or 0)


def gets_call_grammar(request: ToolRequest, parser_class: type, tokenizer: HfTokenizer) -> bool:
    """Whether vllm's own parser gives the request a grammar for DSML, as most do from 0.24.0."""
    trial = request.model_copy(update={"structured_outputs": None})
    parser_class(tokenizer, request.tools).adjust_request(request=trial)
    return bool(trial.structured_outputs and trial.structured_outputs.structural_tag)


def waits_for_reasoning(config: StructuredOutputsConfig) -> bool:
    """Whether the server applies a grammar only after the reasoning has ended."""
    return bool(config.reasoning_parser) and not config.enable_in_reasoning


def is_beyond_xgrammar(schema: object) -> bool:
    """Whether a JSON schema has keywords that xgrammar would ignore."""
    from vllm.v1.structured_output.backend_xgrammar import has_xgrammar_unsupported_json_features

    return bool(has_xgrammar_unsupported_json_features(schema))


def structured_outputs(fields: Mapping[str, object]) -> StructuredOutputs | None:
    from vllm.sampling_params import StructuredOutputsParams

    return cast(StructuredOutputs, StructuredOutputsParams(**fields)) if fields else None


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

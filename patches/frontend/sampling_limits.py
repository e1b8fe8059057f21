"""Refuses the sampling options that this server would ignore, or that would stop its engine.

The check is on the SamplingParams, which every endpoint and the offline API hand to the engine.
"""

import asyncio
from collections.abc import Callable
from functools import cache
from typing import Any

from dsv4_patch.apis.sampling import check_values
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options
from dsv4_patch.overlay.declaration import member
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR, SERVING, frontend_patch

patch = frontend_patch(
    "sampling-limits",
    symptom="a sampling option is silently ignored, or stops the engine for everyone.",
    upstream="vllm-ascend issue 15200",
)

_BUDGET = "thinking_token_budget"
_V1_RUNNER = "vllm.v1.worker.gpu_model_runner"
_V2_VERIFIER = "vllm.v1.worker.gpu.spec_decode.rejection_sampler"
_V1_BATCH = "vllm_ascend.worker.npu_input_batch"
# The V2 model runner raises in the worker past these.
_V2_MOST_TOKEN_IDS = 1024
_V2_MOST_STOP_IDS = 128


@patch.wraps(f"{INPUT_PROCESSOR}._validate_params", pinned=False)
def check_params(
    validate: Callable[..., Any], processor: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    config = processor.vllm_config
    if speaks_v4(config) and hasattr(params, "temperature"):
        model = config.model_config
        try:
            check_values(params, model.get_vocab_size(), model.max_model_len)
            _check_against_tokenizer(params, processor.tokenizer)
            _check_against_runner(params, config)
        except RequestError as error:
            if not hasattr(params, "verify"):
                # vllm 0.13.0 takes any ValueError for the client's.
                raise
            from vllm.exceptions import VLLMValidationError

            raise VLLMValidationError(str(error)) from None
    return validate(processor, params, *args, **kwargs)


def _check_against_tokenizer(params: Any, tokenizer: Any) -> None:
    if params.bad_words and tokenizer is None:
        raise RequestError("bad_words", "needs a tokenizer, and this server has none")
    if params.stop and (tokenizer is None or not params.detokenize):
        raise RequestError("stop", "needs text, and this server makes none; use stop_token_ids")
    if params.min_tokens and params.allowed_token_ids:
        stops = {*params.all_stop_token_ids, getattr(tokenizer, "eos_token_id", None)}
        if stops.issuperset(params.allowed_token_ids):
            raise RequestError(
                "allowed_token_ids", "has only stop tokens, which min_tokens forbids"
            )


def _check_against_runner(params: Any, config: Any) -> None:
    chosen = getattr(params, "logprob_token_ids", None)
    if chosen and params.logprobs != len(chosen) and not hasattr(params, "num_logprobs"):
        raise RequestError("logprob_token_ids", f"this vllm also needs logprobs={len(chosen)}")
    if getattr(params, "watermarking", None) and _ignores_watermarking(params, config):
        raise RequestError("watermarking", "this server was started with no watermark")
    # Only releases with both runners have the switch.
    if getattr(config, "use_v2_model_runner", not _says(_V1_RUNNER, "GPUModelRunner")):
        for name in ("allowed_token_ids", "logit_bias"):
            if len(getattr(params, name) or ()) > _V2_MOST_TOKEN_IDS:
                raise RequestError(name, f"must have at most {_V2_MOST_TOKEN_IDS} token ids")
        if chosen and config.speculative_config and not _says(_V2_VERIFIER, "logprob_token_ids"):
            raise RequestError("logprob_token_ids", "this model runner ignores it with drafts")
        # The end-of-sentence token is yet to be added.
        if params.min_tokens and len(params.all_stop_token_ids) >= _V2_MOST_STOP_IDS:
            problem = f"must have fewer than {_V2_MOST_STOP_IDS} token ids, with min_tokens"
            raise RequestError("stop_token_ids", problem)
    elif getattr(params, _BUDGET, None) is not None and _says(_V1_BATCH, "InputBatch"):
        if not _says(_V1_BATCH, "maybe_create_thinking_budget_state_holder"):
            raise RequestError(_BUDGET, "this vllm-ascend cannot cap thinking; use max_tokens")
        if config.speculative_config:
            problem = "this vllm-ascend cannot cap thinking with drafts; use max_tokens"
            raise RequestError(_BUDGET, problem)


@cache
def _says(module: str, name: str) -> bool:
    """Reads a worker's module, which the API server must not import."""
    return name in current_overlay().upstream.text(module)


def _ignores_watermarking(params: Any, config: Any) -> bool:
    """Where it is on by default, a request that says so has asked for nothing."""
    return not type(params)().watermarking and not getattr(config, "watermark_config", None)


@patch.wraps(member(SERVING, "_check_model"), pinned=False)
async def check_request(check_model: Callable[..., Any], serving: Any, request: Any) -> Any:
    """For what never becomes a SamplingParams, and the rest of one that a request brings whole."""
    engine = getattr(serving, "engine_client", None)
    if engine and speaks_v4(engine.vllm_config):
        try:
            if (getattr(request, "model_extra", None) or {}).get(_BUDGET) is not None:
                raise RequestError(_BUDGET, "this endpoint cannot cap thinking on this release")
            if params := vars(request).get("sampling_params"):
                grammar = params.structured_outputs and vars(params.structured_outputs)
                nested = Field({"structured_outputs": grammar, "extra_args": params.extra_args})
                await asyncio.to_thread(
                    check_options, nested, serving.model_config.get_vocab_size()
                )
        except RequestError as error:
            return serving.create_error_response(str(error))
    return await check_model(serving, request)

"""Rejects the sampling options that this server would ignore, or that would stop its engine.

Most checks are on SamplingParams, so they cover every endpoint and the offline API.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from dsv4_patch.apis.sampling import check_values
from dsv4_patch.chat import RequestError
from dsv4_patch.chat.fields import Field
from dsv4_patch.chat.options import check_options
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.overlay import Moment
from dsv4_patch.overlay.trials import bypass
from dsv4_patch.patches._adapters import sampling_params as release
from dsv4_patch.patches._adapters.api_requests import ApiRequest, nested_sampling_params
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.sampler import logprob_token_ids
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import HttpApp, InputProcessor, Serving, engine_of
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR, frontend_patch
from dsv4_patch.patches.frontend._hooks import checks_requests

patch = frontend_patch(
    "sampling-limits",
    symptom="a sampling option is silently ignored, or stops the engine for every client.",
    upstream="vllm-ascend issue 15200",
)
patch.relies_on(INPUT_PROCESSOR, "self._validate_params(params, ...)")

# Past these limits, the V2 model runner raises an error in the worker.
_V2_MAX_TOKEN_IDS = 1024
_V2_MAX_STOP_IDS = 128


@patch.wraps(f"{INPUT_PROCESSOR}._validate_params", pinned=False)
def check_params(
    validate: Callable[..., object],
    processor: InputProcessor,
    params: object,
    *args: Any,
    **kwargs: Any,
) -> object:
    config = processor.vllm_config
    if speaks_v4(config) and release.is_sampling(params):
        model = config.model_config
        try:
            check_values(params, model.get_vocab_size(), model.max_model_len)
            _check_against_tokenizer(params, processor.tokenizer)
            _check_against_release(params, config)
        except RequestError as error:
            raise front_end().client_error(str(error)) from None
    return validate(processor, params, *args, **kwargs)


@patch.checks_effect(Moment.APP_BUILT)
def other_processor(app: HttpApp) -> str | None:
    engine = app.state.engine_client
    return bypass(engine.input_processor, f"{INPUT_PROCESSOR}._validate_params") if engine else None


def _check_against_tokenizer(params: SamplingParams, tokenizer: HfTokenizer | None) -> None:
    if params.bad_words and tokenizer is None:
        raise RequestError("bad_words", "needs a tokenizer, and this server has none")
    if params.stop and (tokenizer is None or not params.detokenize):
        raise RequestError("stop", "needs text, and this server makes none; use stop_token_ids")
    if params.min_tokens and params.allowed_token_ids:
        stops = {*params.all_stop_token_ids, None if tokenizer is None else tokenizer.eos_token_id}
        if stops.issuperset(params.allowed_token_ids):
            raise RequestError(
                "allowed_token_ids", "has only stop tokens, which min_tokens forbids"
            )


def _check_against_release(params: SamplingParams, config: VllmConfig) -> None:
    wanted = len(logprob_token_ids(params))
    if wanted and params.logprobs != wanted and not release.counts_logprob_token_ids(params):
        raise RequestError("logprob_token_ids", f"this vllm also needs logprobs={wanted}")
    if release.asks_for_a_watermark(params) and not release.has_a_watermark(config):
        raise RequestError("watermarking", "this server was started with no watermark")
    if release.uses_v2_model_runner(config):
        _check_for_v2_runner(params, config)


def _check_for_v2_runner(params: SamplingParams, config: VllmConfig) -> None:
    options = {"allowed_token_ids": params.allowed_token_ids, "logit_bias": params.logit_bias}
    for name, ids in options.items():
        if ids and len(ids) > _V2_MAX_TOKEN_IDS:
            raise RequestError(name, f"must have at most {_V2_MAX_TOKEN_IDS} token ids")
    speculates = logprob_token_ids(params) and config.speculative_config
    if speculates and not release.v2_speculates_with_logprob_token_ids():
        problem = "this model runner ignores it with speculative decoding"
        raise RequestError("logprob_token_ids", problem)
    # vllm has yet to add the EOS token to these.
    if params.min_tokens and len(params.all_stop_token_ids) >= _V2_MAX_STOP_IDS:
        problem = f"must have fewer than {_V2_MAX_STOP_IDS} token ids, with min_tokens"
        raise RequestError("stop_token_ids", problem)


@checks_requests(patch)
async def check_request(serving: Serving, request: ApiRequest) -> None:
    """Checks the grammar and `extra_args` in a request that holds a whole SamplingParams."""
    engine, params = engine_of(serving), nested_sampling_params(request)
    if params and engine and speaks_v4(engine.vllm_config):
        grammar = params.structured_outputs and vars(params.structured_outputs)
        nested = Field({"structured_outputs": grammar, "extra_args": params.extra_args})
        await asyncio.to_thread(check_options, nested, serving.model_config.get_vocab_size())

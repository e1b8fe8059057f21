"""Carries a sampling option that the overlay applies, from a request to the scheduler.

Where a request class or SamplingParams lacks the option's field, its value travels in
`vllm_xargs`, which vllm copies to `extra_args`.
"""

from collections.abc import Callable
from dataclasses import is_dataclass

from dsv4_patch.chat.fields import Field
from dsv4_patch.overlay import Patch
from dsv4_patch.patches._adapters import api_requests as requests
from dsv4_patch.patches._adapters.api_requests import ApiRequest
from dsv4_patch.patches._adapters.scheduler import RequestSamplingParams
from dsv4_patch.patches._adapters.serving import Serving, engine_of
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._hooks import checks_requests
from dsv4_patch.patches.frontend._turn import Turn


def forward_option(patch: Patch, name: str, find: Callable[[Field], Field]) -> None:
    """Declares that every endpoint passes the option on. `find` picks it from a body."""

    @checks_requests(patch)
    async def forward(serving: Serving, request: ApiRequest) -> None:
        engine, turn = engine_of(serving), Turn.current()
        if not (engine and speaks_v4(engine.vllm_config)):
            return
        body = Field(vars(request) | (request.model_extra or {}) | (turn.set_aside if turn else {}))
        option = find(body)
        if not option.given:
            return
        if body["use_beam_search"].value:
            option.refuse("cannot be used with use_beam_search")
        if requests.nested_sampling_params(request):
            option.refuse("belongs in sampling_params")
        if requests.makes_sampling_params(request):
            if not (requests.declares(request, "vllm_xargs") or turn):
                option.refuse("needs --tokenizer-mode deepseek_v4, on this endpoint and release")
            requests.add_extra_arg(request, name, _plain(option))


def option_of(params: RequestSamplingParams, name: str) -> Field:
    """Returns the option as JSON, from its own field or else from `extra_args`."""
    own = Field(getattr(params, name, None), name)
    return Field(_plain(own), name) if own.given else Field(params.extra_args)[name]


def hide_from_vllm(params: RequestSamplingParams, name: str) -> None:
    """Moves the option to `extra_args`, so that vllm's own code for it does not run too."""
    if getattr(params, name, None) is not None:
        params.extra_args = {**(params.extra_args or {}), name: option_of(params, name).value}
        setattr(params, name, None)


def _plain(option: Field) -> object:
    return vars(option.value) if is_dataclass(option.value) else option.value

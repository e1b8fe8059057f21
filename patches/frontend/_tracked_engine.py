"""An engine client that lets us see the token ids of a reply."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from dsv4_patch.apis.generation import Generation
from dsv4_patch.chat.repetition import REPETITION, REPETITION_DETECTED
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.grammars import structured_outputs
from dsv4_patch.patches._adapters.sampling_params import SamplingParams
from dsv4_patch.patches._adapters.serving import (
    EngineClient,
    RequestOutput,
    cache_use,
    reasoning_arguments,
)
from dsv4_patch.patches.frontend._request_body import thinking_switches


class TrackedEngine:
    """Stands in for the engine client during one request, and gives each `Generation` its ids.

    It also tells the engine whether the prompt ends in reasoning. vllm's reasoning parser would do
    that, but we have removed it.
    """

    def __init__(
        self, engine: EngineClient, generations: list[Generation], splits_reasoning: bool
    ) -> None:
        self._engine = engine
        # The list is still empty. `preprocess_chat` fills it before `generate` is called.
        self._generations = iter(generations)
        self._splits_reasoning = splits_reasoning

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def generate(
        self, prompt: object, sampling_params: SamplingParams, *args: Any, **kwargs: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        generation = next(self._generations, None)
        # A beam search calls this once for each token. Its reply is parsed from the text alone.
        if generation is None:
            return self._engine.generate(prompt, sampling_params, *args, **kwargs)
        ids = prompt["prompt_token_ids"] if isinstance(prompt, dict) else ()
        thinking = generation.begin(ids, sampling_params.n, sampling_params.skip_special_tokens)
        if generation.grammar is not None:
            sampling_params.structured_outputs = structured_outputs(generation.grammar)
            front_end().update_grammar(self._engine, prompt, sampling_params)
        if generation.resumes_inside_answer:
            # A grammar would start again from its beginning, in the middle of a call or of JSON.
            sampling_params.structured_outputs = None
        if self._splits_reasoning:
            kwargs |= reasoning_arguments(self._engine, not thinking, thinking_switches(thinking))
        return _tracked(self._engine.generate(prompt, sampling_params, *args, **kwargs), generation)


async def _tracked(
    outputs: AsyncGenerator[RequestOutput, None], generation: Generation
) -> AsyncGenerator[RequestOutput, None]:
    async with aclosing(outputs):
        async for output in outputs:
            if generation.cache_use is None:
                generation.cache_use = cache_use(output)
            for choice in output.outputs:
                generation.add(choice.index, choice.token_ids)
                if choice.stop_reason == REPETITION_DETECTED and choice.finish_reason == "length":
                    # The engine of vllm 0.13.0 has no such reason.
                    choice.finish_reason = REPETITION
            yield output

"""Makes the scheduler force `</think>` in each reply whose reasoning has used its budget."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.thinking_budget import THINKING_BUDGET, ThinkingBudget, read_budget
from dsv4_patch.patches._adapters.bitmask import (
    Bitmask,
    GrammarOutput,
    draft_count,
    expect_a_bitmask,
    takes_a_bitmask,
)
from dsv4_patch.patches._adapters.scheduler import Request, Scheduler, SchedulerOutput
from dsv4_patch.patches.frontend._scheduler_option import hide_from_vllm, option_of


class BudgetKeeper:
    """Each public method wraps the scheduler's method of that name.

    A request is left alone until a step could reach its limit. From then on its draft tokens are
    cut short of the limit. The forced token is thus the first of its step, and does not depend on
    draft tokens, which an async scheduler does not know. One of them could be `</think>`.
    """

    def __init__(self, scheduler: Scheduler, think_open: int, ending: Sequence[int]) -> None:
        self._scheduler = scheduler
        self._think_open, self._ending = think_open, ending
        self._thinking: dict[Request, ThinkingBudget] = {}
        self._near_the_limit: list[Request] = []

    def add_request(self, add: Callable[[Request], None], request: Request) -> None:
        params = request.sampling_params
        # Our API server has refused a bad value. One from elsewhere must not stop the engine.
        with suppress(RequestError):
            if params and (tokens := read_budget(option_of(params, THINKING_BUDGET))) is not None:
                prompt = request.prompt_token_ids or ()
                budget = ThinkingBudget(tokens, prompt, self._think_open, self._ending)
                if budget.limit < request.max_tokens and not budget.is_over(()):
                    self._thinking[request] = budget
        if params:
            hide_from_vllm(params, THINKING_BUDGET)
        add(request)

    def schedule(
        self, schedule: Callable[..., SchedulerOutput], *args: Any, **kwargs: Any
    ) -> SchedulerOutput:
        # For each request near its limit, whether the tokens in flight decide what it may sample.
        must_wait: dict[Request, bool] = {}
        for request, budget in list(self._thinking.items()):
            in_flight = request.num_output_placeholders
            room = budget.limit - request.num_output_tokens - in_flight
            is_near = room <= 1 + self._scheduler.num_spec_tokens
            if request.is_finished() or (is_near and budget.is_over(request.output_token_ids)):
                del self._thinking[request]
            elif is_near:
                request.spec_token_ids = request.spec_token_ids[: max(0, room - 1)]
                must_wait[request] = in_flight > 0 and room <= 0
        step = schedule(*args, **kwargs)
        self._near_the_limit = [r for r in must_wait if r.request_id in step.num_scheduled_tokens]
        for request in self._near_the_limit:
            expect_a_bitmask(step, after_earlier_steps=must_wait[request])
        return step

    def get_grammar_bitmask(
        self, get: Callable[[SchedulerOutput], GrammarOutput | None], step: SchedulerOutput
    ) -> GrammarOutput | None:
        grammars, bitmask = get(step), None
        for request in filter(takes_a_bitmask, self._near_the_limit):
            budget, length = self._thinking[request], request.num_output_tokens
            # The row is not the first only if vllm has padded a new request with draft tokens.
            row = max(0, budget.limit - length)
            is_due = row <= draft_count(step, request.request_id) and not request.is_finished()
            if is_due and not budget.is_over(request.output_token_ids):
                bitmask = bitmask or Bitmask(self._scheduler, step, grammars)
                if not bitmask.force(request.request_id, row, budget.forced_token(length + row)):
                    # The grammar has bound the reply from its start, so there is no reasoning.
                    del self._thinking[request]
        return bitmask.as_output() if bitmask else grammars

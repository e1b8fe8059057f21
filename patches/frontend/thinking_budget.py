"""Ends the reasoning at `thinking_token_budget`, through the bitmask that grammars use.

Every model runner obeys that bitmask. vllm's own budget is in the sampler instead, and
vllm-ascend's V1 runner drops it before 0.27.1rc1, and with speculative decoding.
"""

import copy
from collections.abc import Callable
from typing import Any

from dsv4_patch.chat import RequestError
from dsv4_patch.chat.protocol import THINK_CLOSE, THINK_OPEN
from dsv4_patch.chat.thinking_budget import THINKING_BUDGET, budget_field, read_budget
from dsv4_patch.chat.tokenizer import HfTokenizer
from dsv4_patch.patches._adapters.bitmask import FILL_BITMASK
from dsv4_patch.patches._adapters.config import configured_reasoning_end, load_tokenizer
from dsv4_patch.patches._adapters.front_end import front_end
from dsv4_patch.patches._adapters.sampling_params import SamplingParams, is_sampling
from dsv4_patch.patches._adapters.scheduler import EngineCore
from dsv4_patch.patches._adapters.serving import InputProcessor
from dsv4_patch.patches._seams import ENGINE_CORE, SCHEDULER, after_the_engine_starts
from dsv4_patch.patches._servers import speaks_v4
from dsv4_patch.patches.frontend._budget_keeper import BudgetKeeper
from dsv4_patch.patches.frontend._declaration import INPUT_PROCESSOR, frontend_patch
from dsv4_patch.patches.frontend._scheduler_option import forward_option, hide_from_vllm, option_of

patch = frontend_patch(
    "thinking-budget",
    symptom="thinking_token_budget and budget_tokens are ignored or rejected.",
    upstream="vllm-ascend issues 16061 and 16116",
    delete_when="every supported release caps thinking in each API, also with a drafter",
)
patch.relies_on(INPUT_PROCESSOR, "self._validate_params(params, ...)")
patch.relies_on(f"{ENGINE_CORE}.add_request", "self.scheduler.add_request(request)")
patch.relies_on(ENGINE_CORE, "self.scheduler.get_grammar_bitmask(scheduler_output)")
patch.relies_on(ENGINE_CORE, "not scheduler_output.pending_structured_output_tokens")
patch.relies_on(
    SCHEDULER,
    "GrammarOutput(structured_output_request_ids, bitmask)",
    # vllm 0.32.0 and 0.33.0. Without the last field, a grammar accepts no drafts in that one step.
    "GrammarOutput(structured_output_request_ids, bitmask, num_acceptable_drafts)",
)
# The two layouts of the bitmask's rows that `Bitmask` knows.
patch.relies_on(FILL_BITMASK, "bitmask_tensor[:cumulative_index]", "mask_stride = ...")
_ADD_REQUEST = patch.edits_instances("Scheduler", "add_request")
_SCHEDULE = patch.edits_instances("Scheduler", "schedule")
_GET_BITMASK = patch.edits_instances("Scheduler", "get_grammar_bitmask")

forward_option(patch, THINKING_BUDGET, budget_field)


@patch.wraps(f"{INPUT_PROCESSOR}._validate_params", pinned=False)
def check_budget(
    validate: Callable[..., object],
    processor: InputProcessor,
    params: object,
    *args: Any,
    **kwargs: Any,
) -> object:
    if is_sampling(params) and speaks_v4(processor.vllm_config):
        try:
            if read_budget(option_of(params, THINKING_BUDGET)) is not None:
                _check_can_force(params, processor.tokenizer)
        except RequestError as error:
            raise front_end().client_error(str(error)) from None
        if getattr(params, THINKING_BUDGET, None) is not None:
            # vllm would ask for a --reasoning-config.
            params = copy.copy(params)
            hide_from_vllm(params, THINKING_BUDGET)
    return validate(processor, params, *args, **kwargs)


@after_the_engine_starts(patch)
def keep_budgets(core: EngineCore) -> None:
    config, scheduler = core.vllm_config, core.scheduler
    if speaks_v4(config) and (tags := _think_tags(load_tokenizer(config.model_config))):
        think_open, think_close = tags
        # An operator can have a sentence come before the tag, such as "I must answer now."
        ending = configured_reasoning_end(config)
        ending = ending if ending[-1:] == [think_close] else [think_close]
        keeper = BudgetKeeper(scheduler, think_open, ending)
        _ADD_REQUEST.wrap(scheduler, keeper.add_request)
        _SCHEDULE.wrap(scheduler, keeper.schedule)
        _GET_BITMASK.wrap(scheduler, keeper.get_grammar_bitmask)


def _think_tags(tokenizer: HfTokenizer | None) -> list[int]:
    tags = [] if tokenizer is None else tokenizer.convert_tokens_to_ids([THINK_OPEN, THINK_CLOSE])
    # A tokenizer without these tags gives the same id for both.
    return tags if len(set(tags)) == 2 else []


def _check_can_force(params: SamplingParams, tokenizer: HfTokenizer | None) -> None:
    if not (tags := _think_tags(tokenizer)):
        raise RequestError(THINKING_BUDGET, f"needs a tokenizer that has {THINK_CLOSE}")
    forbids_the_tag = {
        "allowed_token_ids": params.allowed_token_ids and tags[1] not in params.allowed_token_ids,
        "bad_words": any(word.endswith(THINK_CLOSE) for word in params.bad_words or ()),
        "min_tokens": params.min_tokens and tags[1] in params.all_stop_token_ids,
    }
    for name in filter(forbids_the_tag.get, forbids_the_tag):
        raise RequestError(THINKING_BUDGET, f"needs the token {THINK_CLOSE}, which {name} forbids")

"""A limit on the tokens of a reply's reasoning: how it is asked for, and where it falls."""

from collections.abc import Sequence

from dsv4_patch.chat.fields import Field

THINKING_BUDGET = "thinking_token_budget"
_UNLIMITED = -1
_LARGEST_BUDGET = 2**30


def read_budget(budget: Field) -> int | None:
    """Returns None if there is no limit."""
    if not budget.given:
        return None
    tokens = budget.integer(_UNLIMITED, _LARGEST_BUDGET)
    return None if tokens == _UNLIMITED else tokens


def budget_field(body: Field) -> Field:
    """Returns the first field that is set, of vllm's, Anthropic's, Qwen's and OpenRouter's."""
    spellings = (
        body[THINKING_BUDGET],
        body["thinking"].if_object()["budget_tokens"],
        body["thinking_budget"],
        body["reasoning"].if_object()["max_tokens"],
    )
    return next((each for each in spellings if each.given), spellings[0])


class ThinkingBudget:
    """Says which token must come next in one reply, once its reasoning has used the budget.

    `ending` is what is forced then, and its last token is `</think>`.
    """

    def __init__(
        self, tokens: int, prompt: Sequence[int], think_open: int, ending: Sequence[int]
    ) -> None:
        self._think_open, self._ending = think_open, ending
        tags = (think_open, ending[-1])
        since_tag = next((n for n, token in enumerate(reversed(prompt)) if token in tags), None)
        self._prompt_thinks = since_tag is not None and prompt[-1 - since_tag] == think_open
        self._is_closed = since_tag == 0 and not self._prompt_thinks
        self._searched = 0
        # The position in the reply at which the ending begins. Reasoning in the prompt counts, as
        # in a resumed reply. After a raw prompt, the reply's first token may be `<think>`.
        self.limit = tokens - (since_tag or 0) if self._prompt_thinks else tokens + 1

    def is_over(self, reply: Sequence[int]) -> bool:
        """Whether the reasoning has ended, or never began. `reply` may only grow between calls."""
        if reply and not self._is_closed:
            has_begun = self._prompt_thinks or reply[0] == self._think_open
            self._is_closed = not has_begun or self._ending[-1] in reply[self._searched :]
            self._searched = len(reply)
        return self._is_closed

    def forced_token(self, position: int) -> int:
        """Returns the token for a position at or past the limit."""
        return self._ending[min(position - self.limit, len(self._ending) - 1)]

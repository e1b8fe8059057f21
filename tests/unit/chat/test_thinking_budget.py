"""Where a budget's limit falls in a reply."""

import pytest

from dsv4_patch.chat.thinking_budget import ThinkingBudget

OPEN, CLOSE, WORD = 1, 2, 9


def budget(prompt, ending=(CLOSE,)):
    return ThinkingBudget(4, prompt, OPEN, ending)


@pytest.mark.parametrize(
    ("prompt", "limit"),
    [([OPEN], 4), ([OPEN, CLOSE, WORD, OPEN, WORD], 3), ([WORD], 5), ([OPEN, CLOSE, WORD], 5)],
)
def test_the_limit(prompt, limit):
    assert budget(prompt).limit == limit


@pytest.mark.parametrize(
    ("prompt", "reply", "is_over"),
    [
        ([OPEN], [WORD, WORD], False),
        ([OPEN], [WORD, CLOSE, OPEN], True),
        ([CLOSE], [], True),
        ([WORD], [], False),
        ([WORD], [OPEN, WORD], False),
        ([WORD], [WORD, OPEN], True),
    ],
)
def test_whether_the_reasoning_is_over(prompt, reply, is_over):
    stepwise = budget(prompt)
    *_, last = (stepwise.is_over(reply[:length]) for length in range(len(reply) + 1))
    assert last == budget(prompt).is_over(reply) == is_over


def test_a_resumed_reply_goes_on_with_the_ending():
    resumed = budget([OPEN, *[WORD] * 4, 7], ending=(7, 8, CLOSE))
    assert [resumed.forced_token(position) for position in range(3)] == [8, CLOSE, CLOSE]

"""vllm's option `repetition_detection`, which ends a reply that has fallen into a loop."""

from collections import defaultdict, deque
from dataclasses import dataclass, fields

from dsv4_patch.chat.fields import Field

REPETITION_DETECTION = "repetition_detection"
# vllm's finish reason and stop reason for such a reply.
REPETITION = "repetition"
REPETITION_DETECTED = "repetition_detected"
# At worst, each token costs the engine's loop one comparison for each size.
_LARGEST_PATTERN = 1024
_LARGEST_COUNT = 2**30


@dataclass(frozen=True)
class LoopLimits:
    """A loop is a pattern of tokens, with a size in this range, that comes `min_count` times."""

    min_pattern_size: int
    max_pattern_size: int
    min_count: int


def read_loop_limits(option: Field) -> LoopLimits | None:
    """Returns None if the option is absent, or turns the detection off."""
    names = [each.name for each in fields(LoopLimits)]
    for name in option.object().keys() - names:
        option[name].refuse(f"is unknown; the keys are {', '.join(names)}")
    largest = option["max_pattern_size"].integer(0, _LARGEST_PATTERN)
    smallest = option["min_pattern_size"].integer(0, largest)
    count = option["min_count"].integer(2 if largest else 0, _LARGEST_COUNT)
    if count and not option["max_pattern_size"].given:
        option["max_pattern_size"].refuse("is required")
    return LoopLimits(smallest, largest, count) if largest else None


class LoopDetector:
    """Follows one reply. A token costs one comparison for each recent place of the same token.

    vllm's own check makes a Python call for every pattern size, after every token.
    """

    def __init__(self, limits: LoopLimits) -> None:
        self._limits = limits
        self._length = 0
        self._places: defaultdict[int, deque[int]] = defaultdict(deque)
        # For a pattern size, how many of the last tokens equal the token that far before them.
        self._runs: dict[int, int] = {}

    def ends_in_a_loop(self, token: int) -> bool:
        """Takes the reply's next token."""
        limits, here, runs, places = self._limits, self._length, self._runs, self._places[token]
        while places and here - places[0] > limits.max_pattern_size:
            places.popleft()
        self._runs = {here - place: runs.get(here - place, 0) + 1 for place in places}
        places.append(here)
        self._length += 1
        return any(
            run >= size * (limits.min_count - 1) and size >= limits.min_pattern_size
            for size, run in self._runs.items()
        )

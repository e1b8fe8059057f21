"""Requests without their text: only which prefixes they share."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from random import Random
from typing import NamedTuple

# No text is this long.
_POSITIONS = 1 << 32
_LABELS = count(1)


class Text(tuple[tuple[int, int], ...]):
    """Tokens, as parts. A part is a label and the position where it ends.

    A label always follows the same tokens. So two texts are equal up to a position exactly if they
    have the same label there.
    """

    @property
    def length(self) -> int:
        return self[-1][1] if self else 0

    def parts(self) -> Iterator[tuple[int, int, int]]:
        """Yields each part's label, start and end."""
        start = 0
        for label, end in self:
            yield label, start, end
            start = end

    def cut(self, length: int) -> "Text":
        return Text(
            (label, min(end, length)) for label, start, end in self.parts() if start < length
        )

    def with_new(self, tokens: int) -> "Text":
        """Adds tokens that no other text has."""
        return Text((*self, (new_label(), self.length + tokens))) if tokens > 0 else self

    def relabelled(self, labels: Mapping[int, int]) -> "Text":
        return Text((labels[label], end) for label, end in self)

    def tokens(self, first: int, last: int) -> list[int]:
        tokens: list[int] = []
        for label, start, end in self.parts():
            tokens += [label] * (min(end, last) - max(start, first))
        return tokens

    def hashes(self, step: int, length: int) -> list[int]:
        """Names each prefix that is a multiple of `step`, and at most `length`, tokens long."""
        hashes: list[int] = []
        for label, start, end in self.parts():
            base = label * _POSITIONS
            hashes += range(base + start // step + 1, base + min(end, length) // step + 1)
        return hashes


class Request(NamedTuple):
    # The prompt, then the reply.
    text: Text
    prompt_length: int
    # Seconds since the chat's last reply ended. With `Traffic.is_timed`, since the trace began.
    wait: float

    @property
    def reply_length(self) -> int:
        return self.text.length - self.prompt_length


class Traffic(NamedTuple):
    chats: Sequence[Sequence[Request]]
    # Whether each chat is one request, which comes at its own time. If not, a fixed number of
    # chats are live, and a new one begins when one ends.
    is_timed: bool = False

    @property
    def prompt_tokens(self) -> int:
        return sum(request.prompt_length for chat in self.chats for request in chat)

    def first(self, prompt_tokens: int, requests: int = 40_000) -> "Traffic":
        """Returns the first chats, as far as they have this many prompt tokens and requests."""
        chats = []
        for chat in self.chats:
            chats.append(kept := list[Request]())
            for request in chat:
                kept.append(request)
                prompt_tokens, requests = prompt_tokens - request.prompt_length, requests - 1
                if min(prompt_tokens, requests) <= 0:
                    return self._replace(chats=chats)
        return self

    def repeated(self, least_chats: int) -> "Traffic":
        """Adds copies of the chats until there are enough. A copy shares no token with another."""
        chats = list(self.chats)
        while len(chats) < least_chats:
            labels: dict[int, int] = defaultdict(new_label)
            chats += [
                [each._replace(text=each.text.relabelled(labels)) for each in chat]
                for chat in self.chats
            ]
        return self._replace(chats=chats)

    def paced(self, prompt_tokens_per_second: float) -> "Traffic":
        """Stretches the time of a timed trace."""
        start, end = self.chats[0][0].wait, self.chats[-1][0].wait
        scale = self.prompt_tokens / prompt_tokens_per_second / (end - start or 1)
        chats = [[each._replace(wait=(each.wait - start) * scale)] for (each,) in self.chats]
        return self._replace(chats=chats)

    def ideal(self) -> int:
        """Returns the prompt tokens that one engine computes if it never computes one twice."""
        computed: dict[int, int] = defaultdict(int)
        total = 0
        for request in (request for chat in self.chats for request in chat):
            hit = 0
            for label, start, end in request.text.parts():
                if computed[label] > start:
                    hit = min(end, computed[label])
                # A reply's last token is sampled, and not computed.
                computed[label] = max(computed[label], min(end, request.text.length - 1))
            total += max(1, request.prompt_length - hit)
        return total


def new_label() -> int:
    return next(_LABELS)


def agents(chats: int) -> Traffic:
    """The soak's traffic of that name. Tools take a random time, or the chats would keep step."""
    rng, system = Random(0), Text().with_new(3000)

    def chat() -> Iterator[Request]:
        text = system
        for _ in range(30):
            text = text.with_new(1000)
            yield Request(text, text.length - 300, rng.uniform(0, 2))

    return Traffic([list(chat()) for _ in range(chats)])


def one_turn_chats(system_length: int, per_second: float, requests: int = 4000) -> Traffic:
    """Requests that share only a system prompt, which may be empty, and come at random times."""
    rng, system, now, chats = Random(0), Text().with_new(system_length), 0.0, []
    for _ in range(requests):
        now += rng.expovariate(per_second)
        prompt = system.with_new(1 + int(rng.expovariate(1 / 2000)))
        chats.append([Request(prompt.with_new(rng.randint(50, 550)), prompt.length, now)])
    return Traffic(chats, is_timed=True)

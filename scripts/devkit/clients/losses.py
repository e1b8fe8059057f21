"""Finds the tokens of a turn that the next prompt does not repeat, and who changed them."""

import json
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple, Protocol

from devkit.clients.recorder import Exchange
from devkit.clients.wire import Part, request_parts, turn_parts
from dsv4_patch.chat.protocol import EOS

OURS = "the server changed text that the client sent back unchanged"
COMPACTS = "compacts"


class Tokenizer(Protocol):
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class Loss(NamedTuple):
    tokens: int
    # What the client does, such as "drops reasoning", or `OURS`.
    cause: str
    # How the two prompts go on from where they part.
    before: str
    after: str


def losses(exchanges: Sequence[Exchange], tokenizer: Tokenizer) -> Iterator[Loss]:
    turns = [(each, each.reply) for each in exchanges if each.reply and not each.reply.is_aside]
    for (last, reply), (following, next_reply) in pairwise(turns):
        computed = [*last.prompt, *tokenizer.encode(reply.script + EOS)]
        same = _common_length(computed, following.prompt)
        if same == len(computed):
            continue
        cause = _rewrite_at(
            len(tokenizer.decode(computed[:same])),
            tokenizer.decode(computed),
            turn_parts(json.loads(last.request), reply),
            request_parts(json.loads(following.request)),
        )
        if cause != OURS and (reply.is_summary or next_reply.is_summary):
            cause = COMPACTS
        before, after = (tokenizer.decode(ids[same:][:20]) for ids in (computed, following.prompt))
        yield Loss(len(computed) - same, cause, before, after)


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    different = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(different, min(len(first), len(second)))


def _rewrite_at(offset: int, text: str, old: list[Part], new: list[Part]) -> str:
    """The change from `old` to `new` that explains why `text` is repeated only up to `offset`."""
    spans = _spans(text, old)
    changes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    for change, start, end, new_start, new_end in changes:
        after = max((spans[index][1] for index in spans if index < start), default=0)
        # The next part may begin like the one that has come in its place.
        before = min((spans[index][1] for index in spans if index >= end), default=len(text))
        if change == "equal" or not after <= offset <= before:
            continue
        kind = new[new_start].kind if change == "insert" else old[start].kind
        if start == len(old) and kind != "arguments":
            # The conversation has only grown.
            break
        is_kept = kind == "arguments" or any(part.kind == kind for part in new[new_start:new_end])
        return f"{'changes' if is_kept else 'drops'} {kind}"
    return OURS


def _spans(text: str, parts: Sequence[Part]) -> dict[int, tuple[int, int]]:
    """Where each part is in the text, if it is there as the client wrote it."""
    spans, end = {}, 0
    for index, part in enumerate(parts):
        # A token can reach over the white space at either end of a part.
        words = part.text.strip()
        if (start := text.find(words, end)) >= 0:
            end = start + len(words)
            spans[index] = start, end
    return spans

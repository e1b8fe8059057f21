from dsv4_patch.chat.waiting_grammar import WaitingGrammar

CLOSE = 99


class Counting:
    """A grammar that accepts only 0, 1, 2 and so on, in that order."""

    def __init__(self):
        self.next = 0

    def validate_tokens(self, tokens):
        wrong = (i for i, token in enumerate(tokens) if token != self.next + i)
        return tokens[: next(wrong, len(tokens))]

    def accept_tokens(self, _, tokens):
        is_valid = self.validate_tokens(tokens) == tokens
        if is_valid:
            self.next += len(tokens)
        return is_valid

    def rollback(self, count):
        assert 0 < count <= self.next
        self.next -= count

    def fill_bitmask(self, masks, index):
        masks[index] = self.next


def mask(grammar):
    masks = [None]
    grammar.fill_bitmask(masks, 0)
    return masks[0]


def test_the_mask_matches_the_position_after_any_steps_and_rejected_draft_tokens(rng):
    for _ in range(200):
        thought = [*rng.choices(range(50), k=rng.randrange(6)), CLOSE]
        tokens = [*thought, *range(6)]
        grammar, position = WaitingGrammar(Counting(), CLOSE), 0
        while position < len(tokens):
            drafts = tokens[position : position + rng.randrange(1, 5)]
            is_free = position + len(drafts) < len(thought)
            assert grammar.validate_tokens([*drafts, 77]) == ([*drafts, 77] if is_free else drafts)
            assert grammar.accept_tokens("id", drafts)
            rejected = rng.randrange(len(drafts) + 1)
            grammar.rollback(rejected)
            position += len(drafts) - rejected
            assert mask(grammar) == max(position - len(thought), -1)

"""The ring arithmetic, against a record of which position each ring row holds."""

from dsv4_patch.cache.rc3.state_ring import can_lose_rows, mappings_for_chunk, spans_lost_to_drafts


class Ring:
    """The kernel's contract and 0.13.0rc3's block table, for one ratio."""

    def __init__(self, ratio):
        self.ratio, self.lookback = ratio, 4 if ratio == 4 else 0
        self.rows = {}

    def call(self, start, end, table, stamp=0):
        """`stamp` tells a draft token's row from the row of the token that replaced it."""
        ratio = self.ratio
        for position in range(max(start, end // ratio * ratio - self.lookback), end):
            self.rows[table.get(position // 128), position % 128] = position, stamp
        if end // ratio == start // ratio:
            return []
        earlier = range(max(0, start // ratio * ratio - self.lookback), start)
        return [(each, self.rows.get((table.get(each // 128), each % 128))) for each in earlier]


def stock_table(end):
    last = (end - 1) // 128
    return {block: block % 3 for block in range(max(0, last - 2), last + 1)}


def wrong_fetches(rng, ratio, maps_chunks=True, stores_lost_rows=True):
    ring, start, wrong, step_of = Ring(ratio), 0, 0, {}
    for step in range(3000):
        is_chunk = rng.random() < 0.3
        length = (
            rng.choice((384, 512, 768)) + rng.randint(-130, 9) if is_chunk else rng.randint(1, 16)
        )
        end = start + length
        table = stock_table(end)
        for mapping in mappings_for_chunk(start, end) if maps_chunks else ():
            table[mapping.block] = mapping.ring_block
            for row in mapping.rows:
                ring.rows[mapping.ring_block, row] = ring.rows.get((mapping.home, row))
        fetched = ring.call(start, end, table, step)
        wrong += sum(found != (position, step_of[position]) for position, found in fetched)
        step_of.update(dict.fromkeys(range(start, end), step))
        if stores_lost_rows and not is_chunk:
            for span in spans_lost_to_drafts(start, end, ratio):
                ring.call(span.start, span.stop, table, step)
        start = end if is_chunk else rng.randint(start + 1, end)
    return wrong


def test_chunks_and_rejections_read_the_right_rows_only_with_both_fixes(rng):
    for ratio in (4, 128):
        assert wrong_fetches(rng, ratio) == 0
        assert wrong_fetches(rng, ratio, maps_chunks=False) > 0
        assert wrong_fetches(rng, ratio, stores_lost_rows=False) > 0


def test_c4_loses_rows_only_with_four_or_more_draft_tokens():
    assert [can_lose_rows(drafts, 4) for drafts in range(6)] == [False] * 4 + [True] * 2
    assert [can_lose_rows(drafts, 128) for drafts in range(3)] == [False, True, True]

"""The index and its shelf under a toy allocator, whose blocks remember what was written to them."""

from dataclasses import dataclass, field
from itertools import accumulate

from dsv4_patch.cache.eviction_queue import Shelf
from dsv4_patch.cache.prefix_index import STEP, Entries, PrefixIndex

SPANS = (2 * STEP, 8 * STEP)


@dataclass
class Block:
    block_id: int
    ref_cnt: int = 0
    # The hash of each boundary whose entries it has, or a snapshot's.
    rows: list = field(default_factory=list)


class Engine:
    """A text is a string with one letter for each 128 tokens, and a prefix is its own hash."""

    def __init__(self, blocks):
        self.blocks = [Block(number) for number in range(blocks)]
        self.shelf = Shelf(self.blocks)
        self.index = PrefixIndex(*(Entries(span, self.shelf) for span in SPANS), STEP)

    def hit(self, text):
        return self.index.look_up(list(accumulate(text)), len(text) * STEP).length // STEP

    def serve(self, text, prompt=None):
        for _ in self.steps(text, prompt):
            pass

    def steps(self, text, prompt=None):
        hashes = list(accumulate(text))
        hit = self.index.look_up(hashes, len(text) * STEP)
        done, tables = hit.length // STEP, [list(table) for table in hit.tables] or [[], []]
        assert all(block.rows == [("snapshot", hashes[done - 1])] for block in hit.snapshot)
        for table, span in zip(tables, SPANS, strict=True):
            assert [row for block in table for row in block.rows][:done] == hashes[:done]
            for block in table[: hit.length // span]:
                self.shelf.pin(block)
        journey = self.index.begin(hashes, hit, (prompt or len(text)) * STEP + 1)
        for table, span in zip(tables, SPANS, strict=True):
            if hit.length % span:
                table[-1] = self._take(hashes[done - hit.length % span // STEP : done])
        for position in range(done, len(text)):
            for table, span in zip(tables, SPANS, strict=True):
                if position * STEP % span == 0:
                    table.append(self._take([]))
                assert table[-1].ref_cnt == 1
                table[-1].rows.append(hashes[position])
            capture = self._capturer(hashes)
            self.index.advance(journey, tables, (position + 1) * STEP, capture)
            yield
        self.index.finish(journey, tables, self._capturer(hashes))
        for table in tables:
            for block in table:
                self.shelf.unpin(block)
        self.index.shelve(journey)

    def _take(self, rows):
        (block,) = self.shelf.popleft_n(1)
        assert block.ref_cnt == 0
        block.ref_cnt, block.rows = 1, rows
        return block

    def _capturer(self, hashes):
        def capture(boundary, is_wanted):
            blocks = tuple(self._take([("snapshot", hashes[boundary // STEP - 1])]) for _ in "ab")
            for block in blocks:
                self.shelf.unpin(block)
            return blocks

        return capture


def test_a_hit_has_only_its_own_rows_and_no_block_is_lost(rng):
    engine, texts, running, hits = Engine(rng.choice([70, 120, 400])), [""], [], 0
    for _ in range(3000):
        if len(running) < 3:
            earlier = rng.choice(texts[-8:])
            text = (earlier[: rng.randrange(30)] + "".join(rng.choices("ab", k=5)))[:28]
            texts.append(text)
            hits += engine.hit(text) > 0
            running.append(engine.steps(text, rng.randint(1, len(text))))
        request = rng.choice(running)
        if next(request, "ended") == "ended":
            running.remove(request)
        assert engine.shelf.num_free_blocks == sum(not block.ref_cnt for block in engine.blocks)
    assert hits > 100
    for request in running:
        list(request)
    engine.index.clear()
    assert engine.shelf.blank_blocks == len(engine.blocks)


def test_with_memory_to_spare_every_boundary_can_be_resumed(rng):
    engine, text = Engine(200), "".join(rng.choices("ab", k=30))
    engine.serve(text)
    assert [engine.hit(text[:kept] + "z") for kept in range(31)] == list(range(31))


def test_a_chat_is_evicted_from_its_end_and_falls_back_on_its_milestones():
    engine, text, hits = Engine(60), "a" * 21, []
    engine.serve(text, prompt=19)
    while engine.shelf.num_free_blocks:
        engine.shelf.popleft_n(1)
        hits.append(engine.hit(text))
    assert list(dict.fromkeys(hits)) == [21, 19, 16, 8, 0]


def test_the_next_turn_leaves_no_copy_of_a_partial_block_behind():
    engine = Engine(100)
    engine.serve("aaa")
    blank = engine.shelf.blank_blocks
    engine.serve("aaab")
    assert engine.shelf.blank_blocks == blank - 2


def test_long_dead_chats_make_way_for_live_short_ones():
    engine = Engine(80)
    for letter in "abcdef":
        engine.serve(letter * 24)
    for _ in range(20):
        missed = [letter for letter in "ghijklmnopqr" if not engine.hit(letter * 3)]
        for letter in "ghijklmnopqr":
            engine.serve(letter * 3)
    assert missed == []

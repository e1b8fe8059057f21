"""The index and its queue under a toy allocator, whose blocks remember what was written."""

from dataclasses import dataclass, field
from itertools import accumulate

from dsv4_patch.cache.eviction_queue import EvictionQueue
from dsv4_patch.cache.prefix_index import ALIGNMENT, CompressedGroup, PrefixIndex

SPANS = (2 * ALIGNMENT, 8 * ALIGNMENT)


@dataclass
class Block:
    block_id: int
    ref_cnt: int = 0
    # The hash of each boundary whose entries it has, or of its snapshot's boundary.
    contents: list = field(default_factory=list)


class Engine:
    """A text is a string with one letter for each 128 tokens, and a prefix is its own hash."""

    def __init__(self, blocks, has_pool=False):
        self.blocks = [Block(number) for number in range(blocks)]
        self.queue = EvictionQueue(self.blocks)
        groups = (CompressedGroup(span, self.queue) for span in SPANS)
        self.index = PrefixIndex(*groups, ALIGNMENT, has_pool)

    def hit(self, text):
        return self.index.look_up(list(accumulate(text)), len(text) * ALIGNMENT).length // ALIGNMENT

    def serve(self, text, prompt=None):
        for _ in self.steps(text, prompt):
            pass

    def steps(self, text, prompt=None):
        hashes = list(accumulate(text))
        hit = self.index.look_up(hashes, len(text) * ALIGNMENT)
        done, tables = hit.length // ALIGNMENT, [list(table) for table in hit.tables] or [[], []]
        assert all(block.contents == [("snapshot", hashes[done - 1])] for block in hit.snapshot)
        for table, span in zip(tables, SPANS, strict=True):
            assert [each for block in table for each in block.contents][:done] == hashes[:done]
            for block in table[: hit.length // span]:
                self.queue.pin(block)
        request = self.index.begin(hashes, hit, (prompt or len(text)) * ALIGNMENT + 1)
        for table, span in zip(tables, SPANS, strict=True):
            if hit.length % span:
                table[-1] = self._take(hashes[done - hit.length % span // ALIGNMENT : done])
        for position in range(done, len(text)):
            for table, span in zip(tables, SPANS, strict=True):
                if position * ALIGNMENT % span == 0:
                    table.append(self._take([]))
                assert table[-1].ref_cnt == 1
                table[-1].contents.append(hashes[position])
            take_snapshot = self._snapshot_taker(hashes)
            self.index.publish(request, tables, (position + 1) * ALIGNMENT, take_snapshot)
            yield
        self.index.finish(request, tables, self._snapshot_taker(hashes))
        for table in tables:
            for block in table:
                self.queue.unpin(block)
        self.index.order_for_eviction(request)

    def _take(self, contents):
        (block,) = self.queue.popleft_n(1)
        assert block.ref_cnt == 0
        block.ref_cnt, block.contents = 1, contents
        return block

    def _snapshot_taker(self, hashes):
        def take_snapshot(boundary, is_important):
            blocks = tuple(
                self._take([("snapshot", hashes[boundary // ALIGNMENT - 1])]) for _ in "ab"
            )
            for block in blocks:
                self.queue.unpin(block)
            return blocks

        return take_snapshot


def test_a_hit_has_only_its_own_kv_and_no_block_is_lost(rng):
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
        assert engine.queue.num_free_blocks == sum(not block.ref_cnt for block in engine.blocks)
    assert hits > 100
    for request in running:
        list(request)
    engine.index.clear()
    assert engine.queue.num_empty_blocks == len(engine.blocks)


def test_with_memory_to_spare_every_boundary_can_be_resumed(rng):
    engine, text = Engine(200), "".join(rng.choices("ab", k=30))
    engine.serve(text)
    assert [engine.hit(text[:kept] + "z") for kept in range(31)] == list(range(31))


def test_a_chat_is_evicted_from_its_end_and_falls_back_on_its_periodic_snapshots():
    engine, text, hits = Engine(60), "a" * 21, []
    engine.serve(text, prompt=19)
    while engine.queue.num_free_blocks:
        engine.queue.popleft_n(1)
        hits.append(engine.hit(text))
    assert list(dict.fromkeys(hits)) == [21, 19, 16, 8, 0]


def test_with_a_pool_the_oldest_chat_goes_before_another_loses_its_tail():
    def hit_of_the_newer_chat(has_pool):
        engine = Engine(120, has_pool)
        engine.serve("a" * 21)
        engine.serve("b" * 21)
        while engine.index.look_up_entries(list(accumulate("a" * 21)), 21 * ALIGNMENT).length:
            engine.queue.popleft_n(1)
        return engine.hit("b" * 21)

    assert hit_of_the_newer_chat(has_pool=False) < hit_of_the_newer_chat(has_pool=True) == 21


def test_the_next_turn_leaves_no_copy_of_a_partial_block_behind():
    engine = Engine(100)
    engine.serve("aaa")
    empty = engine.queue.num_empty_blocks
    engine.serve("aaab")
    assert engine.queue.num_empty_blocks == empty - 2


def test_long_dead_chats_make_way_for_live_short_ones():
    engine = Engine(80)
    for letter in "abcdef":
        engine.serve(letter * 24)
    for _ in range(20):
        missed = [letter for letter in "ghijklmnopqr" if not engine.hit(letter * 3)]
        for letter in "ghijklmnopqr":
            engine.serve(letter * 3)
    assert missed == []

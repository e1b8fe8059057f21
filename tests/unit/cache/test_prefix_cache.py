"""The prefix cache in a toy engine, which has two steps in flight and a connector that can fail."""

from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate

from dsv4_patch.cache.contract import CopySource
from dsv4_patch.cache.eviction_queue import EvictionQueue
from dsv4_patch.cache.prefix_cache import PrefixCache
from dsv4_patch.cache.prefix_index import ALIGNMENT, CompressedGroup

# A letter of a text stands for 128 tokens. These are the letters in a C4 and in a C128 block.
SPANS = (2, 4)


@dataclass(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    # By position, the prefix that each entry was computed from.
    entries: dict = field(default_factory=dict)


class Request:
    def __init__(self, name, text):
        self.request_id, self.block_hashes = name, list(accumulate(text))
        self.num_prompt_tokens = self.num_tokens = len(text) * ALIGNMENT + 1
        self.all_token_ids, self.num_computed_tokens = (), 0
        self.tables, self.is_spoilt, self.has_ended = ([], []), False, False

    def entries(self, start, end):
        """Yields the block and the right contents of each position, in both groups."""
        for table, span in zip(self.tables, SPANS, strict=True):
            yield from ((table[at // span], at, self.block_hashes[at]) for at in range(start, end))

    def write(self, start, end):
        for block, position, prefix in self.entries(start, end):
            block.entries[position] = None if self.is_spoilt else prefix


class Managers:
    """Meets `dsv4_patch.cache.contract.Managers`. A snapshot is one block that holds nothing."""

    tokens_per_hash = ALIGNMENT

    def __init__(self, count):
        self.blocks = [Block(number) for number in range(count)]
        self.queue, self.copies = EvictionQueue(self.blocks), []
        self.groups = tuple(CompressedGroup(span * ALIGNMENT, self.queue) for span in SPANS)

    def block_tables(self, request):
        return request.tables

    def take_snapshot(self, request, boundary, is_important):
        if not self.queue.num_free_blocks:
            return None
        block = self._take()
        self.queue.unpin(block)
        return (block,)

    def copy_sources(self, hit):
        return [CopySource(self.queue, hit.tables[group][-1]) for group in self._partial(hit)]

    def restore(self, request, hit):
        for group in self._partial(hit):
            table = hit.tables[group]
            self.copies.append((table[-1], request.tables[group][len(table) - 1]))

    def allocate(self, request, hit):
        for table, found, span in zip(request.tables, hit.tables, SPANS, strict=False):
            table += found[: hit.length // ALIGNMENT // span]
            for block in table:
                self.queue.pin(block)
        length = len(request.block_hashes)
        needed = [
            -(-length // span) - len(t) for t, span in zip(request.tables, SPANS, strict=True)
        ]
        if sum(needed) > self.queue.num_free_blocks:
            return self.free(request)
        for table, count in zip(request.tables, needed, strict=True):
            table += [self._take() for _ in range(count)]
        return request.tables

    def free(self, request):
        for table in request.tables:
            for block in reversed(table):
                self.queue.unpin(block)

    def _partial(self, hit):
        return [group for group, span in enumerate(SPANS) if hit.length // ALIGNMENT % span]

    def _take(self):
        block = self.queue.popleft()
        block.ref_cnt = 1
        return block


class Engine:
    def __init__(self, rng, blocks):
        self.rng, self.managers = rng, Managers(blocks)
        self.cache = PrefixCache(self.managers, has_connector=True, has_pool=False)
        self.running, self.in_flight = [], deque()
        self.hits = self.failed_loads = 0

    def step(self, arrivals):
        self.cache.publish(self.running)
        for request in arrivals:
            self._admit(request)
        spans = {}
        for request in self.running:
            start = request.num_computed_tokens // ALIGNMENT
            if start < len(request.block_hashes):
                spans[request] = (start, start + 1)
                request.num_computed_tokens += ALIGNMENT
        step = (self.managers.copies, spans)
        self.managers.copies = []
        self.cache.step_scheduled(step, [each.request_id for each in spans])
        self.in_flight.append(step)
        if len(self.in_flight) > 1:
            self._run(self.in_flight.popleft())

    def _admit(self, request):
        length = len(request.block_hashes) - 1
        hit, loaded = self.cache.index.look_up(request.block_hashes, length * ALIGNMENT), 0
        if (
            self.rng.random() < 0.4
            and (offer := length - length % SPANS[1]) * ALIGNMENT > hit.length
        ):
            hit = self.cache.index.look_up_entries(request.block_hashes, hit.length)
            loaded = offer * ALIGNMENT - hit.length
        if self.cache.admit(request, hit, loaded, partial(self.managers.allocate, request, hit)):
            request.num_computed_tokens = hit.length + loaded
            request.is_spoilt = bool(loaded) and self.rng.random() < 0.3
            # The host writes a load at once, while the device still has earlier steps to run.
            for block, _, _ in request.entries(
                hit.length // ALIGNMENT, length + 1 if loaded else 0
            ):
                block.entries = {}
            request.write(hit.length // ALIGNMENT, request.num_computed_tokens // ALIGNMENT)
            self.running.append(request)
            self.hits += bool(hit.snapshot)
            self.failed_loads += request.is_spoilt

    def _run(self, step):
        copies, spans = step
        for source, destination in copies:
            destination.entries = dict(source.entries)
        spans = {request: span for request, span in spans.items() if not request.has_ended}
        for request, (start, end) in spans.items():
            request.write(start, end)
            found = (block.entries.get(at) == right for block, at, right in request.entries(0, end))
            assert request.is_spoilt or all(found)
        with self.cache.step_returning(step):
            for request, (_, end) in spans.items():
                if request.is_spoilt:
                    self.cache.distrust(request.request_id)
                if request.is_spoilt or end == len(request.block_hashes):
                    request.has_ended = True
                    self.running.remove(request)
                    self.cache.release(request, partial(self.managers.free, request))


def test_no_request_reads_a_failed_load_or_a_block_that_a_load_has_overwritten(rng):
    engine, texts = Engine(rng, rng.choice([40, 60, 90])), [""]
    for _ in range(3000):
        arrivals = []
        while len(engine.running) + len(arrivals) < 3 and rng.random() < 0.7:
            text = rng.choice(texts[-6:])[: rng.randrange(16)] + "".join(rng.choices("ab", k=2))
            texts.append(text)
            arrivals.append(Request(str(len(texts)), text))
        engine.step(arrivals)
    assert min(engine.hits, engine.failed_loads) > 20
    while not engine.cache.is_idle:
        engine.step([])
    assert engine.managers.queue.num_free_blocks == len(engine.managers.blocks)

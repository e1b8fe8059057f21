"""The order of eviction that EvictionQueue's docstring states."""

from types import SimpleNamespace

from dsv4_patch.cache.eviction_queue import EvictionQueue, Priority


def queue_of(count):
    blocks = [SimpleNamespace(block_id=number, ref_cnt=0) for number in range(count)]
    return EvictionQueue(blocks), blocks


def next_blocks(queue, count):
    return [queue.popleft_n(1)[0].block_id for _ in range(count)]


def test_blocks_of_one_age_are_reused_by_priority():
    queue, blocks = queue_of(4)
    for block, priority in zip(
        blocks, (Priority.BODY, Priority.TAIL, Priority.SPARE), strict=False
    ):
        queue.put([priority], (block,), priority)
    assert next_blocks(queue, 4) == [3, 2, 1, 0]


def test_a_body_goes_before_a_tail_once_it_is_eight_times_as_old():
    def first_to_go(age_of_the_body):
        queue, (body, tail, *_) = queue_of(1 + age_of_the_body)
        queue.put(["body"], (body,), Priority.BODY)
        queue.pin(tail)
        queue.popleft_n(age_of_the_body - 1)
        queue.put(["tail"], (tail,), Priority.TAIL)
        queue.unpin(tail)
        return "body" if queue.popleft_n(1) == [body] else "tail"

    assert [first_to_go(age) for age in (7, 9)] == ["tail", "body"]


def test_evicting_one_block_of_a_snapshot_empties_the_others():
    queue, blocks = queue_of(3)
    queue.put(["snapshot"], tuple(blocks), Priority.BODY)
    queue.popleft_n(1)
    assert (queue.get("snapshot"), queue.num_empty_blocks) == (None, 2)

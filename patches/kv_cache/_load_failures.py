"""Carries failed KV loads from a worker's threads to the scheduler.

The failures travel in vllm's set of invalid block ids. We put the request's id into that set too.
Block ids alone are not enough: the blocks may belong to another request by the time that the
scheduler hears, and a release with several pools uses the same block ids in each.
"""

from queue import SimpleQueue

# Request ids and block ids.
failures: SimpleQueue[str | int] = SimpleQueue()


def take_failures() -> set[str | int]:
    return {failures.get() for _ in range(failures.qsize())}

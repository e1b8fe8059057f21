"""Carries failed KV loads from a worker's threads to the scheduler.

They travel in vllm's set of invalid block ids. A request's id goes there too, since its blocks may
be another's by the time that the scheduler hears, and 0.13.0rc3's two pools share their numbers.
"""

from queue import SimpleQueue

# Request ids and block ids.
failures: SimpleQueue[str | int] = SimpleQueue()


def take_failures() -> set[str | int]:
    return {failures.get() for _ in range(failures.qsize())}

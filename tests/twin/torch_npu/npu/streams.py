"""Everything runs at once and in order, so there is nothing to wait for."""

from contextlib import nullcontext

import torch

from dsv4_twin.counting import Counting
from dsv4_twin.faults import faulty_kernel


class Event:
    """An event whose clock gives each kernel launch 1 ms. Record timed events in pairs."""

    _running = None

    def __init__(self, enable_timing=False, **kwargs):
        self._is_timed = enable_timing

    def record(self, stream=None):
        if not self._is_timed:
            return
        if Event._running is None:
            Event._running = Counting().__enter__()
        else:
            Event._running.__exit__(None, None, None)
            self._counted, Event._running = Event._running, None

    def elapsed_time(self, end):
        launches, moved = end._counted.launches, end._counted.bytes
        slowness = (
            100 * launches[faulty_kernel("SLOW")] + moved[faulty_kernel("SLOW_WHEN_LARGE")] / 1e6
        )
        return launches.total() + slowness

    def synchronize(self):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True


class Stream:
    device = torch.device("cpu")

    def __init__(self, *args, **kwargs):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def record_event(self):
        return Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        pass


def current_stream(device=None):
    return Stream()


def stream(chosen):
    return nullcontext()

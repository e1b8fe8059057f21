"""Everything runs at once and in order, so there is nothing to wait for."""

from contextlib import nullcontext

import torch


class Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True


class ExternalEvent(Event):
    pass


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

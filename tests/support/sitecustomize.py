"""Saves CPU in every Python of a test's image. servers.py copies this file there."""

import gc
import os
import sys
import time

_collect = gc.collect


def _collect_unless_vllm_asks(generation=2):
    """vllm collects many times as it starts, to measure device memory, which the twin makes up."""
    caller = sys._getframe(1).f_globals["__name__"]
    return 0 if caller.startswith("vllm") else _collect(generation)


gc.collect = _collect_unless_vllm_asks
# Collecting less often takes a sixth off importing vllm.
gc.set_threshold(200_000)
# Otherwise a forked process's first collection copies every page that it shares with its parent.
os.register_at_fork(before=gc.freeze)
# vllm's processes wait for each other by spinning on this call, which takes a whole core each.
os.sched_yield = lambda: time.sleep(0.0005)

"""Measures the time of a call on the device."""

from collections.abc import Callable

import torch

_CALLS, _ROUNDS = 10, 3


def microseconds(call: Callable[[], object], in_a_graph: bool) -> float:
    """Returns the time per call. Outside a graph, it includes the host's time to launch kernels."""

    def calls() -> None:
        for _ in range(_CALLS):
            call()

    call()
    run = calls
    if in_a_graph:
        with torch.npu.graph(graph := torch.npu.NPUGraph()):
            calls()
        run = graph.replay
    times = []
    for _ in range(_ROUNDS):
        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(min(times) * 1e3 / _CALLS)

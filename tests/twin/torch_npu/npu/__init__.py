"""`torch.npu`: a device that exists by name and runs nothing."""

from torch_npu.npu.streams import Event, ExternalEvent, Stream

__all__ = ["Event", "ExternalEvent", "NPUGraph", "Stream", "device_count", "is_available"]


class NPUGraph:
    pass


def is_available():
    # Otherwise torch would try to seed and synchronise it.
    return False


def device_count():
    return 1

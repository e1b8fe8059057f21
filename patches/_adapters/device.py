"""The Ascend card that this process runs on."""

from functools import cache


@cache
def device_family() -> str:
    """Returns vllm-ascend's name for the card's family, such as "A2", "A3" or "A5" (Ascend 950)."""
    from vllm_ascend.utils import get_ascend_device_type

    return str(get_ascend_device_type().name)


def is_a5() -> bool:
    return device_family() == "A5"

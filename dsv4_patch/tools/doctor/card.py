"""Finds out which family of card this machine has, without asking the driver."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dsv4_patch.overlay.source import Upstream

# How SOC_VERSION, and the name of the folder of custom kernels, begin for each family.
FAMILIES = {
    "A2": ("ascend910b",),
    "A3": ("ascend910_93",),
    "A5": ("ascend950", "ascend910_95"),
    "310P": ("ascend310p",),
}
_HUAWEI = "0x19e5"
_PCI_DEVICES = {"0xd802": "A2", "0xd803": "A3", "0xd500": "310P"}


class Card(NamedTuple):
    family: str
    evidence: str
    # False if the evidence only says which card the image was made for.
    is_certain: bool = False


def family_of(name: str) -> str | None:
    return next((each for each, names in FAMILIES.items() if name.lower().startswith(names)), None)


def built_for(upstream: Upstream) -> str | None:
    found = re.search(r"__device_type__ = '_?(\w+)'", upstream.text("vllm_ascend._build_info"))
    return found[1] if found else None


def find_card(
    given: str | None, upstream: Upstream, bus: Path = Path("/sys/bus/pci/devices")
) -> Card | None:
    if given:
        return Card(given, "--soc", is_certain=True)
    for vendor in sorted(bus.glob("*/vendor")):
        device = vendor.with_name("device").read_text().strip()
        if vendor.read_text().strip() == _HUAWEI and device in _PCI_DEVICES:
            return Card(_PCI_DEVICES[device], "this machine's PCI bus", is_certain=True)
    if family := family_of(os.environ.get("SOC_VERSION", "")):
        return Card(family, "SOC_VERSION")
    family = built_for(upstream)
    return Card(family, "vllm-ascend's build, as no card was found") if family else None

"""Which family of card this is, without asking its driver."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from dsv4_patch.overlay.source import Upstream

# By family, how its SOC_VERSION and its folder of custom kernels begin.
FAMILIES = {
    "A2": ("ascend910b",),
    "A3": ("ascend910_93",),
    "A5": ("ascend950", "ascend910_95"),
    "310P": ("ascend310p",),
}
_HUAWEI = "0x19e5"
_PCI_DEVICES = {"0xd802": "A2", "0xd803": "A3", "0xd500": "310P"}


class Soc(NamedTuple):
    family: str
    evidence: str
    # As against what the image was made for.
    is_the_cards: bool = False


def family_of(name: str) -> str | None:
    return next((each for each, names in FAMILIES.items() if name.lower().startswith(names)), None)


def built_for(upstream: Upstream) -> str | None:
    found = re.search(r"__device_type__ = '_?(\w+)'", upstream.text("vllm_ascend._build_info"))
    return found[1] if found else None


def find_soc(
    given: str | None, upstream: Upstream, bus: Path = Path("/sys/bus/pci/devices")
) -> Soc | None:
    if given:
        return Soc(given, "--soc", is_the_cards=True)
    for vendor in sorted(bus.glob("*/vendor")):
        device = vendor.with_name("device").read_text().strip()
        if vendor.read_text().strip() == _HUAWEI and device in _PCI_DEVICES:
            return Soc(_PCI_DEVICES[device], "this machine's PCI bus", is_the_cards=True)
    if family := family_of(os.environ.get("SOC_VERSION", "")):
        return Soc(family, "SOC_VERSION")
    family = built_for(upstream)
    return Soc(family, "vllm-ascend's build, as no card was found") if family else None

"""Checks that need the twin's ops but no server. They run in the stack, from `in_stack/`."""

from pathlib import Path

import pytest

from devkit.server import FORK
from support.launching import PATCHED, STOCK, execute

IN_STACK = Path(__file__).with_name("in_stack")
PATHS = (
    *("float", "fused", "fused with eplb", "unfused"),
    *("mc2 fused", "mc2 unfused", "mc2 with eplb", "fused mc2", "fused mc2 in mode 2"),
)


def report(image, script, **variables):
    lines = execute(image, image.python, IN_STACK / script, **FORK | variables).stdout.splitlines()
    return dict(line.split(" -> ") for line in lines if " -> " in line and "INFO" not in line)


@pytest.mark.parametrize(
    ("variables", "limited"),
    [(PATCHED, "True"), pytest.param(STOCK, "False", marks=pytest.mark.slow)],
    ids=["patched", "stock"],
)
def test_every_routed_path_takes_the_configs_limit(image, variables, limited):
    found = report(image, "routed_paths.py", **variables, VLLM_ASCEND_ENABLE_FUSED_MC2="1")
    assert found == dict.fromkeys(PATHS, limited) | {"another model": "False"}


def test_the_twin_stores_refuses_and_counts_as_it_says(image):
    assert report(image, "contracts.py") == {
        "an op that it lacks": "NotImplementedError",
        "a name that torch_npu lacks": "AttributeError",
        "fp32 activations": "KernelRefusal",
        "a hidden size of 768": "KernelRefusal",
        "a rope row too many": "KernelRefusal",
        "fresh memory is NaN": "True",
        "rows stored for 0..9 at ratio 4": "[4, 5, 6, 7, 8, 9]",
        "rows stored for 0..127 at ratio 128": "[]",
        "rows stored for 0..129 at ratio 128": "[128, 129]",
        "rows stored through block 0": "[]",
        "entries written of 3": "[True, True, False]",
        "launches": "5",
        "bytes are counted": "True",
    }

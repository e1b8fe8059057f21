"""Every edit to a real engine core is declared, so that the overlay sees it overwritten.

Each soak run fails on an undeclared edit. These tests show that the check finds the edits.
"""

import json

import pytest

from devkit.server import mtp
from devkit.soak_plan import DECODE_NODE, SIZES

pytestmark = pytest.mark.releases(">=0.13.0rc3")

ONE_REQUEST = {"arguments": {"count": 1, "prompt": 10, "reply": 1}}
SHORT = (*SIZES, "--max-model-len", "1024")


def test_each_patch_notices_when_its_edit_to_a_decode_node_is_overwritten(stack, soak):
    node = ("--no-disable-hybrid-kv-cache-manager", "--kv-transfer-config", json.dumps(DECODE_NODE))
    report = soak.run((*SHORT, *node, *mtp(1)), "alike", **ONE_REQUEST)
    assert report.faults == {}
    assert report.edits["core.step_fn"] == ["forced-reset"]
    assert report.edits["scheduler.update_from_output"] == ["failed-loads", "kv-agreement"]
    assert report.edits["scheduler._update_from_kv_xfer_finished"] == ["late-notices"]
    assert report.edits["connector.get_num_new_matched_tokens"] == ["kv-agreement"]
    assert (["padding-limit"] in report.edits.values()) != stack.is_rc3


def test_the_prefix_cache_declares_its_edits_and_the_soak_would_notice_if_not(stack):
    name = "ring-snapshots" if stack.is_rc3 else "partial-blocks"
    report = stack.caching_soak.run(SHORT, "alike", **ONE_REQUEST)
    assert report.faults == {}
    for edit in ("scheduler.schedule", "coordinator.cache_blocks", "pool.free_block_queue"):
        assert report.edits[edit] == [name]
    undeclared = stack.caching_soak.run(SHORT, "alike", **ONE_REQUEST, undeclared=[name])
    assert undeclared.faults == {"undeclared edit": "scheduler.schedule"}

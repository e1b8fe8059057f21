"""The probes by which the chat APIs fit a vllm that the lock does not have."""

import pytest

from support.servers import API_PATCHES


@pytest.mark.parametrize("name", API_PATCHES)
def test_a_probe_passes_with_its_patch_and_fails_without_it(stack, synchronous, name):
    if name == "batch-chat" and not stack.since(20):
        pytest.skip("this vllm has no batch endpoint")
    report = synchronous.get(f"/probe?patch={name}&also_without").json()
    assert (report["at_start"], report["with"]) == ("its probe has passed", None)
    assert bool(report["without"]) == (
        name != "batch-chat" or stack.stock_batch_ends_at_a_quoted_tag
    )
    assert synchronous.turn("still served").content == "still served"

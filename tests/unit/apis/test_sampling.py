"""The rules about sampling that need no vllm."""

import pytest

from dsv4_patch.apis.sampling import seed_at
from dsv4_patch.launch.lossy_settings import inexact_settings
from dsv4_patch.overlay.source import Upstream

VERIFY = "--additional-config.rejection_sampler_config"
METHOD = "--speculative-config.rejection_sample_method"


@pytest.mark.parametrize(
    ("setting", "value", "drafts", "is_refused"),
    [
        (f"{VERIFY}.enable_block_verify", True, 3, True),
        (f"{VERIFY}.enable_block_verify", True, 2, False),
        (f"{VERIFY}.enable_entropy_verify", True, 1, True),
        (f"{VERIFY}.enable_entropy_verify", "false", 1, False),
        (f"{VERIFY}.enable_entropy_verify", True, 0, False),
        (METHOD, "synthetic", 1, True),
        (METHOD, "standard", 1, False),
        # This release does not read it.
        ("--additional-config.enable_reduce_sample", True, 0, False),
    ],
)
def test_a_setting_is_refused_only_where_it_acts(tmp_path, setting, value, drafts, is_refused):
    (tmp_path / "ascend_config.py").write_text("enable_block_verify = enable_entropy_verify = 0")
    found = list(
        inexact_settings({setting: value}.get, drafts, Upstream({"vllm_ascend": tmp_path}))
    )
    assert len(found) == is_refused
    assert all(setting.rpartition(".")[2] in cause for cause, _ in found)


def test_the_choices_of_a_request_share_no_seed():
    """vllm gives them consecutive seeds, and the NPU's generator takes 63 bits."""
    seeds = {seed_at(seed, position) for seed in range(-20, 20) for position in range(200)}
    assert len(seeds) == 40 * 200
    assert all(0 <= seed < 2**63 for seed in seeds)

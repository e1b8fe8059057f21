"""What 0.13.0rc3 cannot run, with and without the overlay. test_launch_rules.py has each rule."""

import pytest

from devkit.models import TINY_V4, write_model
from devkit.server import FORK, mtp
from support.launching import PATCHED, SMALL, STOCK, api, failed_start, refusal, run_python

pytestmark = pytest.mark.slow

FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3"}}
PRO_LAYERS = {"compress_ratios": [128, 128, 4, 128, 4, 0]}
DSPARK = {"dspark_block_size": 5}


@pytest.mark.verifies("checkpoint-check")
def test_every_problem_is_named_in_one_line(image, tmp_path):
    model = write_model(tmp_path, TINY_V4 | FP8 | PRO_LAYERS | DSPARK)
    line = refusal(image, model, (*SMALL, *mtp(1)), PATCHED)
    for fix in ("0.20.2rc1 or later", "ModelSlim W8A8", '"method": "dspark"'):
        assert fix in line


def test_stock_starts_on_the_wrong_layers_and_drafter_and_gives_no_advice_on_fp8(image, tmp_path):
    with api(image, write_model(tmp_path, TINY_V4 | PRO_LAYERS | DSPARK), (*SMALL, *mtp(1)), STOCK):
        pass
    assert "ModelSlim" not in failed_start(
        image, write_model(tmp_path, TINY_V4 | FP8), SMALL, STOCK
    )


_ON_A5 = """
    import sys
    from vllm import LLM
    from vllm_ascend import utils
    import torch_npu

    torch_npu.npu.get_soc_version = lambda: 260
    utils._ascend_device_type = utils.AscendDeviceType.A5
    LLM(sys.argv[1], enforce_eager=True, skip_tokenizer_init=True, max_model_len=1024)
"""


def test_stock_ends_in_an_unrelated_error_on_an_ascend_950(image, checkpoint):
    done = run_python(image, _ON_A5, checkpoint(), status=1, **STOCK, **FORK)
    assert "argument 'nope_dytpe'" in done.stdout + done.stderr

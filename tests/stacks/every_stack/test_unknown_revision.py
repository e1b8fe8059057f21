"""The server and doctor agree on a checkpoint whose revision only its name could tell."""

import pytest

from devkit.models import TINY_V4, write_model
from devkit.server import V4_FLAGS
from support.doctor import findings, said
from support.launching import PATCHED, SMALL, api, failed_start

DSPARK = TINY_V4 | {"dspark_block_size": 5}
FIX = "set VLLM_ASCEND_DSV4_REVISION=0731"


@pytest.mark.parametrize(
    ("variable", "flags", "is_error"),
    [
        ("", V4_FLAGS, True),
        ("VLLM_ASCEND_DSV4_REVISION=preview", V4_FLAGS, False),
        ("", (*V4_FLAGS, "--skip-tokenizer-init"), False),
        ("", ("--tokenizer-mode", "hf"), False),
    ],
)
def test_doctor_asks_for_it_where_prompts_are_ours(stack, tmp_path, variable, flags, is_error):
    model = write_model(tmp_path, DSPARK)
    line = f"VLLM_ASCEND_APPLY_DSV4_PATCH=1 {variable} vllm serve {model} {' '.join(flags)}"
    (script := tmp_path / "serve.sh").write_text(line)
    found = findings(stack.name, script, area="checkpoint")
    assert (FIX in said(found, "error")) == is_error


@pytest.mark.weekly
def test_the_server_stops_until_the_name_tells(stack, tmp_path):
    model, flags = write_model(tmp_path / "model", DSPARK), (*SMALL, *V4_FLAGS)
    assert FIX in failed_start(stack.image, model, flags, PATCHED)
    june = model.rename(tmp_path / "DeepSeek-V4-Flash-DSpark")
    with api(stack.image, june, flags, PATCHED) as server:
        assert "preview revision (from the name" in server.log.read_text()

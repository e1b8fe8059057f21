"""A drafter that is not there. unit/test_checkpoint.py has the rules themselves."""

import shlex

import pytest

from devkit.server import FORK, ServerExited, dspark, mtp
from support.doctor import DSPARK, MTP, findings, said, write_headers
from support.launching import PATCHED, refusal, without
from support.twin import PAGED

pytestmark = pytest.mark.releases(">=0.13.0rc3")

JULY = ("--official-keys-only", "--short-yarn", "--dspark")


def doctors_errors(stack, folder, arguments, area):
    (script := folder / "serve.sh").write_text(shlex.join(("vllm", "serve", *arguments)))
    return said(findings(stack.name, script, area=area), "error")


def test_the_method_or_release_to_use_is_named_at_once(stack, checkpoint):
    flags = mtp(1) if stack.since(25) else dspark(5)
    line = refusal(stack.image, checkpoint(*JULY), flags, PATCHED | FORK)
    assert line.endswith('"method": "dspark"' if stack.since(25) else "0.26.0rc1 or later")


@pytest.mark.releases("==0.26.0rc1")
def test_stock_loads_the_target_and_then_fails_obscurely(twin):
    with (
        pytest.raises(ServerExited, match=r"KeyError|AssertionError") as exited,
        twin((*PAGED, *mtp(1)), without("drafter-check"), ("--dspark",)),
    ):
        pass
    assert "Loading weights took" in str(exited.value)


@pytest.mark.releases(">=0.20.2rc1")
def test_a_rotated_checkpoint_needs_the_drafters_copies(stack, soak, tmp_path):
    has_dspark = stack.since(25)
    flags, drafter = (dspark(5), DSPARK) if has_dspark else (mtp(1), MTP[:1])
    rotation = {"quarot": {"rotation_map": {"global_rotation": "rotation.safetensors"}}}
    folder = write_headers(tmp_path, drafter=drafter, optional=rotation)
    way_out = "use a conversion that has them"
    assert way_out in doctors_errors(stack, tmp_path, (str(folder), *flags), "checkpoint")
    assert way_out in soak.run(("--model", str(folder), *flags), "alike").faults["crash"]


@pytest.mark.releases(">=0.20.2rc1,<=0.23.0")
@pytest.mark.parametrize("drafts", [1, 2])
def test_later_drafts_need_the_block_size_that_the_proposer_assumes(stack, soak, tmp_path, drafts):
    flags = ("--max-model-len", "1024", "--block-size", "32", *mtp(drafts))
    is_refused = drafts > 1 and stack.name in ("0.21.0rc1", "0.22.1rc1")
    way_out = "use --block-size 128, or one draft"
    errors = doctors_errors(stack, tmp_path, ("DeepSeek-V4-Flash", *flags), "launch")
    assert (way_out in errors) == is_refused
    report = soak.run(flags, "alike", arguments={"count": 1, "prompt": 9, "reply": 9})
    assert (way_out in report.faults["crash"]) if is_refused else report.faults == {}

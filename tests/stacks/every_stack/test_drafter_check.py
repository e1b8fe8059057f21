"""Drafters that cannot run, on real engines. test_launch_rules.py checks each rule's verdict."""

import shlex

import pytest

from devkit.server import FORK, ServerExited, mtp
from support.doctor import said
from support.launching import PATCHED, refusal, without
from support.twin import PAGED

pytestmark = pytest.mark.releases(">=0.13.0rc3")


@pytest.mark.releases("==0.26.0rc1")
def test_the_method_to_use_is_named_in_one_line(stack, checkpoint):
    line = refusal(
        stack.image,
        checkpoint("--official-keys-only", "--short-yarn", "--dspark"),
        mtp(1),
        PATCHED | FORK,
    )
    assert line.endswith('"method": "dspark"')


@pytest.mark.releases("==0.26.0rc1")
def test_stock_loads_the_target_and_then_fails_obscurely(twin):
    with (
        pytest.raises(ServerExited, match=r"KeyError|AssertionError") as exited,
        twin((*PAGED, *mtp(1)), without("drafter-check"), ("--dspark",)),
    ):
        pass
    assert "Loading weights took" in str(exited.value)


@pytest.mark.releases(">=0.20.2rc1,<=0.23.0")
@pytest.mark.parametrize("tokens", [1, 2])
def test_later_draft_tokens_need_the_block_size_that_the_proposer_assumes(
    stack, soak, doctor, tokens
):
    flags = ("--max-model-len", "1024", "--block-size", "32", *mtp(tokens))
    is_refused = tokens > 1 and stack.name in ("0.21.0rc1", "0.22.1rc1")
    fix = "use --block-size 128, or one draft token"
    errors = said(doctor("", shlex.join(flags)), "error")
    assert (fix in errors) == is_refused
    report = soak.run(flags, "alike", arguments={"count": 1, "prompt": 9, "reply": 9})
    assert (fix in report.faults["crash"]) if is_refused else report.faults == {}

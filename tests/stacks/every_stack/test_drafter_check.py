"""A drafter that is not there. unit/test_checkpoint.py has the rules themselves."""

import pytest

from devkit.server import FORK, ServerExited, dspark, mtp
from support.launching import PATCHED, refusal, without
from support.twin import PAGED

pytestmark = pytest.mark.releases(">=0.13.0rc3")

JULY = ("--official-keys-only", "--short-yarn", "--dspark")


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

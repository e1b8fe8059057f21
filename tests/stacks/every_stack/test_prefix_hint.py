"""Without `prefix-cache`, the start-up log says what it would save, and only where it would."""

import re

import pytest

from devkit.soak_plan import SIZES
from support.tiers import in_ci_only_on

pytestmark = pytest.mark.releases(">=0.13.0rc3")


def hints(soak, *flags, prompt=10):
    """Returns the hints that a starting engine logs, and the hit of a prompt that is sent twice."""
    before = len(soak.log)
    arguments = {"first": (prompt, 1), "asks": [(prompt, 1, {})]}
    report = soak.run((*SIZES, *flags), "follow_ups", arguments=arguments, kv_gib=30)
    assert report.faults == {}
    return re.findall("dsv4-patch hint: (.*)", soak.log[before:]), report.hit_tokens


@in_ci_only_on("0.13.0rc3", "0.26.0rc1")
@pytest.mark.parametrize("size", ["32", pytest.param("128", marks=pytest.mark.weekly)])
def test_the_hint_gives_the_step_that_stock_really_hits_in(stack, soak, size, tier):
    """The prompt is nearly two of the larger steps long, so its hit shows which step it is."""
    (hint,), hit = hints(soak, "--block-size", size, prompt=32_700)
    assert hint.endswith("VLLM_ASCEND_DSV4_ENABLE=prefix-cache cuts that to about 64")
    said = re.search(r"steps of ([\d,]+) tokens", hint)
    assert ("there is no prefix cache" in hint) == (not said) == stack.is_rc3
    assert hit == (32_768 - int(said[1].replace(",", "")) if said else 0)


@in_ci_only_on("0.13.0rc3")
def test_there_is_none_where_the_group_is_on_or_would_be_refused_or_do_nothing(stack, soak, tier):
    short = ("--max-model-len", "1024")
    assert hints(stack.caching_soak, *short)[0] == []
    assert hints(soak, *short, "--no-enable-prefix-caching")[0] == []
    events = ("--kv-events-config", '{"enable_kv_cache_events": true, "publisher": "null"}')
    refused = ("--no-enable-chunked-prefill",) if stack.is_rc3 else events
    assert hints(soak, *short, *refused)[0] == []

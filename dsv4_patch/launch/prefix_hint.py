"""Says what the `prefix-cache` group would save a server that runs without it."""

import copy
import os

from dsv4_patch.cache.layout import C128_RATIO
from dsv4_patch.cache.prefix_index import ALIGNMENT
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.rule import discover_rules
from dsv4_patch.launch.rules.prefix_cache import GROUP
from dsv4_patch.overlay.process import load_overlay
from dsv4_patch.overlay.settings import ENABLE


def prefix_cache_hint(facts: LaunchFacts, has_stock_cache: bool) -> str | None:
    """Returns None if the group is on or skipped, or if it would be refused or do nothing.

    The facts must have prefix caching as the operator chose it, even if the release turns it off.
    """
    settings = facts.overlay.settings
    group = [each for each in facts.overlay.patches if each.opt_in_group == GROUP]
    is_decided = any(each.names & {*settings.enabled, *settings.skipped} for each in group)
    # A decode node gets its prompts' KV from a prefill node.
    is_decode_node = facts.kv_role == "kv_consumer"
    if is_decided or is_decode_node or not facts.options.get("--enable-prefix-caching", True):
        return None
    enabled = ",".join((*settings.enabled, GROUP))
    supposed = copy.copy(facts)
    supposed.overlay = load_overlay({**os.environ, ENABLE: enabled}, facts.overlay.upstream)
    if not any(each.affects(facts.vllm_config) and supposed.overlay.fits(each) for each in group):
        return None
    rules = (rule for rule in discover_rules() if any(map(rule.belongs_to, group)))
    if any(found.level == "error" for rule in rules for found in rule.findings(supposed)):
        return None
    loss = "there is no prefix cache, so each turn of a chat computes its whole history again"
    if has_stock_cache:
        step = facts.block_size * C128_RATIO
        loss = f"prefix hits come in steps of {step:,} tokens, so each turn of a chat computes "
        loss += f"about {step // 2:,} tokens again"
    return f"{loss}; {ENABLE}={enabled} cuts that to about {ALIGNMENT // 2}"

"""Judges whether a capture shows each setting of a launch script."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from dsv4_patch.launch.options import Unresolved
from dsv4_patch.launch.shell.serve_command import Launch
from dsv4_patch.launch.shell.unknown import origins
from dsv4_patch.overlay.settings import ENABLE, SKIP, split_names
from dsv4_patch.tools.profile.batches import Batches, batches_of, spans
from dsv4_patch.tools.profile.capture import Capture
from dsv4_patch.tools.profile.inference import counted
from dsv4_patch.tools.profile.rules import RULES, pattern
from dsv4_patch.tools.profile.table import KERNEL_DETAILS

CONFIRMED, CONTRADICTED, NOT_VISIBLE = "confirmed", "contradicted", "not visible"
_DRAFTS = ("--speculative-config.num_speculative_tokens", "--spec-tokens")
_NZ = ("--additional-config.weight_nz_mode", "VLLM_ASCEND_ENABLE_NZ")
_BUDGET = "--max-num-batched-tokens"
# A step is padded to a multiple of the ranks.
_MOST_PADDING = 64
_FUSED = f"{ENABLE}=fused-kernels"
_CHOOSE_FUSED = {"fused-kernels", "kernels", "all"}
_RULE_FOR = {name: rule for rule in RULES["settings"] for name in rule["names"]}
KNOWN_FLAGS = {name.partition(".")[0] for name in (*_RULE_FOR, *_DRAFTS, _BUDGET)}


class SettingVerdict(NamedTuple):
    setting: str
    verdict: str
    evidence: str = ""


def judge(launch: Launch, capture: Capture) -> Iterator[SettingVerdict]:
    settings = dict(_settings(launch))
    for name, value in settings.items():
        rule = _RULE_FOR.get(name)
        # Values that we do not judge are not printed, since one may be an API key.
        if not rule and name not in (*_DRAFTS, *_NZ, _BUDGET):
            yield SettingVerdict(name, NOT_VISIBLE)
        elif origins(value):
            yield SettingVerdict(name, NOT_VISIBLE, f"{origins(value)[0]} cannot be resolved")
        elif rule and (winner := next(each for each in rule["names"] if each in settings)) != name:
            yield SettingVerdict(name, NOT_VISIBLE, f"{winner} overrides it")
        else:
            label = name if value is True else f"{name}={value}"
            yield SettingVerdict(label, *_verdict(name, value, launch, capture))


def _settings(launch: Launch) -> Iterator[tuple[str, Any]]:
    skipped = split_names(launch.variables.get(SKIP, ""))
    for name, value in launch.settings():
        if name == ENABLE and not origins(value):
            for group in split_names(value):
                if group in _CHOOSE_FUSED:
                    yield _FUSED, _CHOOSE_FUSED.isdisjoint(skipped) or "skipped"
                else:
                    yield f"{ENABLE}={group}", True
        elif name.startswith("--no-") and f"--{name[5:]}" in _RULE_FOR:
            yield f"--{name[5:]}", False
        else:
            yield name, value


def _verdict(name: str, value: Any, launch: Launch, capture: Capture) -> tuple[str, str]:
    if name in _RULE_FOR:
        return _by_kernels(_RULE_FOR[name], value, capture)
    if name in _NZ:
        if not capture.nz_calls:
            return NOT_VISIBLE, "no kernel has WeightNz in its name"
        evidence = f"WeightNz in {capture.nz_calls:,} calls' names"
        return (NOT_VISIBLE if str(value) == "0" else CONFIRMED), evidence
    batches = batches_of(capture)
    try:
        number = launch.number(name, 0)
    except Unresolved:
        return NOT_VISIBLE, "it is not a number"
    if not batches:
        return NOT_VISIBLE, "it needs the Input Shapes of a Level1 kernel_details.csv"
    return _drafts(number, batches) if name in _DRAFTS else _budget(number, batches)


def _by_kernels(rule: dict[str, Any], value: Any, capture: Capture) -> tuple[str, str]:
    is_on = str(value).lower() not in (str(rule.get("off_at", 0)), "false", "none", "skipped")
    shown, instead = (capture.matching(pattern(*rule[key])) for key in ("shown_by", "instead"))
    if not is_on:
        if rule.get("only_it") and (shown or instead):
            return (CONTRADICTED, counted(shown)) if shown else (CONFIRMED, counted(instead))
        return NOT_VISIBLE, ""
    if shown:
        return CONFIRMED, "; ".join(filter(None, (counted(shown), rule.get("caveat"))))
    if rule.get("needs_collectives") and capture.kind != KERNEL_DETAILS:
        return NOT_VISIBLE, "op_statistic.csv leaves most communication out"
    if not instead:
        return NOT_VISIBLE, ""
    lacking = rule["shown_by"][0]
    return CONTRADICTED, f"no {lacking}, but {counted(instead, 3)}. {rule.get('hint', '')}".strip()


def _drafts(drafts: int, batches: Batches) -> tuple[str, str]:
    if not batches.decode:
        return NOT_VISIBLE, "the capture has no decode step"
    if batches.widths and batches.drafts is not None:
        evidence = f"{batches.kernel}'s decode calls have {batches.drafts + 1} tokens per request"
        if batches.drafts == drafts:
            return CONFIRMED, evidence
        # Short prompts look like decode steps, and may outnumber them.
        return (NOT_VISIBLE if drafts + 1 in batches.widths else CONTRADICTED), evidence
    evidence = f"{batches.kernel}'s decode calls have {spans(batches.decode)} tokens"
    if batches.drafts == drafts:
        return CONFIRMED, f"{evidence}, if one request was running"
    fits = any(not tokens % (max(drafts, 0) + 1) for tokens in batches.decode)
    return (NOT_VISIBLE if fits or batches.drafts is None else CONTRADICTED), evidence


def _budget(budget: int, batches: Batches) -> tuple[str, str]:
    largest = max((*batches.prefill, *batches.decode))
    evidence = f"{batches.kernel}'s largest call has {largest:,} tokens"
    if largest == budget:
        return CONFIRMED, evidence
    # Only attention is sure to see no other rank's tokens.
    is_over = largest > budget + _MOST_PADDING and re.search("Att(n|ention)", batches.kernel)
    return (CONTRADICTED if is_over else NOT_VISIBLE), evidence

"""Rules about the checkpoints that 0.13.0rc3 cannot run."""

from collections.abc import Callable, Iterator

from dsv4_patch.checkpoint.drafter import drafter_of, missing_copies
from dsv4_patch.checkpoint.number_format import declares_fp8_or_fp4
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.rule import LAUNCH_OR_CHECKPOINT, Check, Rule, Stage, rule, v4_checkpoint
from dsv4_patch.launch.rules.drafter import NO_DRAFTER, cannot_draft, tensors_to_load, wrong_method

_FLASH_RATIOS = [0, 0, *[4, 128] * 20, 4]
_FEWEST_LAYERS = 4
_FIXED_BY_KERNELS = {"index_topk": 512, "sliding_window": 128}


def _rule(areas: tuple[str, ...]) -> Callable[[Check], Rule]:
    return rule(
        v4_checkpoint,
        enforced_by="checkpoint-check",
        stage=Stage.ARGUMENTS,
        holds_without_patch=True,
        areas=areas,
    )


def _cannot_run(cause: str, fix: str) -> Finding:
    return error(f"vllm-ascend 0.13.0rc3 cannot run this checkpoint, as {cause}", fix)


@_rule(("checkpoint",))
def rc3_layers(facts: LaunchFacts) -> Iterator[Finding]:
    layers = facts.config.get("num_hidden_layers", len(_FLASH_RATIOS))
    # 0.13.0rc3's own configs give a layer that has only a sliding window the ratio 1.
    given = facts.config.get("compress_ratios") or _FLASH_RATIOS
    ratios = [0 if each == 1 else each for each in given]
    is_like_flash = ratios[:layers] == _FLASH_RATIOS[:layers]
    if not is_like_flash or not _FEWEST_LAYERS <= layers <= len(_FLASH_RATIOS):
        yield _cannot_run(
            f"it ignores compress_ratios and builds {_FEWEST_LAYERS} to {len(_FLASH_RATIOS)} of "
            f"V4-Flash's layers (0, 0, 4, 128, 4, ...), not {layers} that begin {ratios[:5]}",
            "use vllm-ascend 0.20.2rc1 or later",
        )


@_rule(("checkpoint",))
def rc3_kernel_sizes(facts: LaunchFacts) -> Iterator[Finding]:
    for key, value in _FIXED_BY_KERNELS.items():
        if facts.config.get(key, value) != value:
            cause = f"{key} is {facts.config[key]}, and the kernels take only {value}"
            yield _cannot_run(cause, "use a later release")


@_rule(("checkpoint",))
def rc3_number_format(facts: LaunchFacts) -> Iterator[Finding]:
    if declares_fp8_or_fp4(facts.config):
        yield _cannot_run(
            "its quantization_config declares FP8 or FP4 weights",
            "use a ModelSlim W8A8 conversion, which has no such key, with --quantization ascend",
        )


@_rule(LAUNCH_OR_CHECKPOINT)
def rc3_drafter_method(facts: LaunchFacts) -> Iterator[Finding]:
    if found := wrong_method(facts):
        yield found


@_rule(LAUNCH_OR_CHECKPOINT)
def rc3_mtp_copies(facts: LaunchFacts) -> Iterator[Finding]:
    if not (method := facts.own_drafter):
        return
    tensors = tensors_to_load(facts)
    if (missing := missing_copies(tensors)) and drafter_of({}, tensors) == "mtp":
        yield cannot_draft(
            method,
            f"this release's MTP needs {' and '.join(missing)}, which ModelSlim conversions have",
            f"add copies of the target's, or {NO_DRAFTER}",
        )

"""Tries each kernel on the device against the stock chain, and agrees on them with every rank."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_world_group
from vllm_ascend.utils import enable_custom_op, get_ascend_device_type

from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches.kernels._stock_chains import IS_PAGED, STOCK_CHAINS
from dsv4_patch.patches.kernels._timing import microseconds

# Past this, an offset into Pro's streams would not fit the kernels' 32 bits.
_MOST_TOKENS = 1 << 16
# Enough to fill every core many times over.
_PREFILL_TOKENS = 1024
_INT8_ONLY = ("indexer_query", "indexer_keys")


class Choice(dict[str, int]):
    """For each kernel that is on, the most tokens that it is used for."""

    def takes(self, kernel: str, tokens: int) -> bool:
        return 0 < tokens <= self.get(kernel, 0)


class Verdict(NamedTuple):
    most_tokens: int
    reason: str


class Sizes(NamedTuple):
    decode: int
    prefill: int
    decode_is_in_a_graph: bool


def choose_kernels(runner: Any) -> Choice:
    try:
        judge = _judge_for(runner)
        verdicts = {name: judge(name) for name in STOCK_CHAINS}
    except Exception as error:
        verdicts = dict.fromkeys(STOCK_CHAINS, Verdict(0, _one_line(error)))
    world = get_world_group()
    of_ranks: list[Any] = [None] * world.world_size
    torch.distributed.all_gather_object(of_ranks, verdicts, group=world.cpu_group)
    choice = Choice()
    for name in STOCK_CHAINS:
        (most, reason), rank = min((each[name], rank) for rank, each in enumerate(of_ranks))
        if most:
            choice[name] = most
        if not world.rank:
            extent = "on" if most == _MOST_TOKENS else f"on up to {most} tokens" if most else "off"
            say = logger.info if most else logger.warning
            say("dsv4-patch: kernel %s is %s. In rank %d, %s", name, extent, rank, reason)
    return choice


def _judge_for(runner: Any) -> Callable[[str], Verdict]:
    from dsv4_patch.kernels.launch import load_from
    from dsv4_patch.kernels.package import TARGETS, Build, UnusablePackage, installed_package
    from dsv4_patch.kernels.setting import Setting

    if (soc := get_ascend_device_type().name) not in TARGETS:
        raise NotImplementedError(f"it is not written for the {soc}")
    try:
        load_from(package := installed_package(Build.here(soc)))
        logger.info(
            "dsv4-patch: kernels come from %s", package.folder if package else "their source"
        )
    except UnusablePackage as error:
        logger.warning("dsv4-patch: %s. The kernels are compiled now", error)
    config, limits = runner.model_config.hf_text_config, runner.scheduler_config
    ranks = runner.parallel_config.tensor_parallel_size
    shares = (config.num_attention_heads // ranks, config.moe_intermediate_size // ranks)
    setting = Setting(config.hidden_size, *shares, IS_PAGED, runner.dtype)
    decode = min(limits.max_num_seqs * runner.decode_threshold, limits.max_num_batched_tokens)
    prefill = max(decode, min(_PREFILL_TOKENS, limits.max_num_batched_tokens))
    sizes = Sizes(decode, prefill, runner.compilation_config.cudagraph_mode.has_full_cudagraphs())
    return lambda name: try_kernel(name, setting, sizes, runner.device)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def try_kernel(name: str, setting: Any, sizes: Sizes, device: Any) -> Verdict:
    from dsv4_patch.kernels.catalogue import KERNELS
    from dsv4_patch.kernels.comparison import disagreement, outcome
    from dsv4_patch.kernels.setting import Examples

    if name in _INT8_ONLY and setting.dtype != torch.bfloat16:
        return Verdict(0, "it is only for bf16")
    enable_custom_op()
    kernel, times = KERNELS[name], []

    def example(tokens: int) -> Any:
        return kernel.reference.example(Examples(setting, tokens, device))

    both = (kernel.op, STOCK_CHAINS[name])
    try:
        for tokens in (1, sizes.prefill - 1 | 1):
            found, expected = (outcome(kernel.op, run, example(tokens)) for run in both)
            if problem := disagreement(found, expected):
                return Verdict(0, f"it differs from stock at {tokens} tokens: {problem}")
        for tokens, in_a_graph in (
            (sizes.decode, sizes.decode_is_in_a_graph),
            (sizes.prefill, False),
        ):
            times.append([microseconds(partial(run, *example(tokens)), in_a_graph) for run in both])
    except Exception as error:
        return Verdict(0, f"it could not be compiled or run: {_one_line(error)}")
    reason = " and ".join(
        f"{ours:.0f} µs against stock's {stocks:.0f} for {tokens} tokens"
        for (ours, stocks), tokens in zip(times, sizes, strict=False)
    )
    wins_decode, wins_prefill = (ours <= stocks for ours, stocks in times)
    most = 0 if not wins_decode else _MOST_TOKENS if wins_prefill else sizes.decode
    return Verdict(most, f"it takes {reason}")


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"

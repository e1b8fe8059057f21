"""Chooses the kernels: each rank tries them all, and the worst result counts for every rank."""

import torch
from vllm.distributed import get_world_group
from vllm_ascend.utils import enable_custom_op

from dsv4_patch.kernels.package import TARGETS, Build, UnusablePackage, installed_package
from dsv4_patch.kernels.setting import Setting
from dsv4_patch.kernels.trial import (
    MAX_TOKENS,
    KernelChoice,
    StockChain,
    TrialResult,
    TrialSizes,
    one_line,
    try_kernel,
)
from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.device import device_family
from dsv4_patch.patches._adapters.runner import V1ModelRunner

# This is enough to fill every core many times over.
_PREFILL_TOKENS = 1024


def choose_kernels(
    runner: V1ModelRunner, stock_chains: dict[str, StockChain], is_paged: bool
) -> KernelChoice:
    try:
        results = _try_all(runner, stock_chains, is_paged)
    except Exception as error:
        results = dict.fromkeys(stock_chains, TrialResult(0, one_line(error)))
    world = get_world_group()
    by_rank = [results] * world.world_size
    torch.distributed.all_gather_object(by_rank, results, group=world.cpu_group)
    choice = KernelChoice()
    for name in stock_chains:
        worst, rank = min((each[name], rank) for rank, each in enumerate(by_rank))
        if worst.most_tokens:
            choice[name] = worst.most_tokens
        if world.rank == 0:
            _log(name, worst, rank)
    return choice


def _try_all(
    runner: V1ModelRunner, stock_chains: dict[str, StockChain], is_paged: bool
) -> dict[str, TrialResult]:
    _load_op_package()
    enable_custom_op()
    config, limits = runner.model_config.hf_text_config, runner.scheduler_config
    ranks = runner.parallel_config.tensor_parallel_size
    setting = Setting(
        hidden=config.hidden_size,
        heads=config.num_attention_heads // ranks,
        expert_width=config.moe_intermediate_size // ranks,
        is_paged=is_paged,
        dtype=runner.dtype,
    )
    decode = min(limits.max_num_seqs * runner.decode_threshold, limits.max_num_batched_tokens)
    prefill = max(decode, min(_PREFILL_TOKENS, limits.max_num_batched_tokens))
    uses_graphs = runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
    sizes = TrialSizes(decode, prefill, uses_graphs)
    return {
        name: try_kernel(name, stock, setting, sizes, runner.device)
        for name, stock in stock_chains.items()
    }


def _load_op_package() -> None:
    # This imports Triton, which may be missing.
    from dsv4_patch.kernels.launch import load_from

    if (soc := device_family()) not in TARGETS:
        raise NotImplementedError(f"it is not written for the {soc}")
    try:
        package = installed_package(Build.here(soc))
    except UnusablePackage as error:
        logger.warning("dsv4-patch: %s. The kernels are compiled now", error)
        return
    load_from(package)
    logger.info("dsv4-patch: kernels come from %s", package.folder if package else "their source")


def _log(name: str, result: TrialResult, rank: int) -> None:
    tokens = result.most_tokens
    state = {0: "off", MAX_TOKENS: "on"}.get(tokens, f"on up to {tokens} tokens")
    log = logger.info if tokens else logger.warning
    log("dsv4-patch: kernel %s is %s. In rank %d, %s", name, state, rank, result.reason)

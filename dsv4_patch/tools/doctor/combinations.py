"""Settings that do not go together. Each rule asks the source whether this release minds."""

from collections.abc import Iterator

from dsv4_patch.cache import kv_exchange
from dsv4_patch.launch.draft_blocks import block_obstacles
from dsv4_patch.launch.lossy_settings import LOSSLESS_CHECK, inexact_settings
from dsv4_patch.overlay.settings import ENABLE, SWITCH
from dsv4_patch.tools.doctor.finding import Finding, error, warning
from dsv4_patch.tools.doctor.server import GRAPH_MODE, PLATFORM, RUNNER, Server
from dsv4_patch.tools.doctor.stand_in import vllm_config_of

_LOADER = "vllm.model_executor.model_loader.default_loader"
_THREADS = "--model-loader-extra-config.enable_multithread_load"
_RETENTION = ("--prefix-cache-retention-interval", "VLLM_PREFIX_CACHE_RETENTION_INTERVAL")
_FLASHCOMM = "FlashComm1 (VLLM_ASCEND_ENABLE_FLASHCOMM1 or enable_flashcomm1)"


def loading_in_threads(server: Server) -> Iterator[Finding]:
    threads = server.launch.get(_THREADS, False)
    if not isinstance(threads, bool):
        cause = f"enable_multithread_load is {threads!r}, and not a boolean"
        cure = "write true or false without quotes"
        if server.source.says("enable_multithread_load must be a bool", _LOADER):
            yield error(f"{cause}, which this vllm refuses", cure)
        else:
            yield warning(f"{cause}: any string counts as true, and vllm 0.24 refuses it", cure)
    strategy = server.launch.get("--safetensors-load-strategy", "lazy")
    if threads and strategy != "lazy":
        cause = f"enable_multithread_load does not work with --safetensors-load-strategy {strategy}"
        is_refused = server.source.says("enable_multithread_load does not support", _LOADER)
        yield (error if is_refused else warning)(cause, "remove one of them")


def flashcomm_needs_ranks(server: Server) -> Iterator[Finding]:
    if server.feature("enable_flashcomm1") and server.size("tensor") == 1:
        yield _without_flashcomm(server, "--tensor-parallel-size above 1")


def flashcomm_needs_expert_parallel(server: Server) -> Iterator[Finding]:
    if server.feature("enable_flashcomm1") and not server.is_expert_parallel:
        yield _without_flashcomm(server, "--enable-expert-parallel")


def _without_flashcomm(server: Server, needed: str) -> Finding:
    cause, cure = f"{_FLASHCOMM} needs {needed}", "add that, or turn FlashComm1 off"
    if server.source.says("Flash Comm v1", *PLATFORM):
        return error(cause, cure, absent=True)
    return warning(f"{cause}, and is switched off without it", cure)


def context_parallel_attention(server: Server) -> Iterator[Finding]:
    if not server.feature("enable_dsa_cp"):
        return
    if server.source.says("DSA CP requires SP", *PLATFORM) and not server.has_flashcomm:
        cause = f"on this release, enable_dsa_cp needs {_FLASHCOMM}"
        yield error(cause, "export VLLM_ASCEND_ENABLE_FLASHCOMM1=1, or remove it", absent=True)
    if server.source.says("DSA-CP and PCP", *PLATFORM) and server.size("prefill-context") > 1:
        cause = "enable_dsa_cp does not work with --prefill-context-parallel-size"
        yield error(cause, "remove enable_dsa_cp")


def drafts_under_sequence_parallelism(server: Server) -> Iterator[Finding]:
    is_checked = server.source.says("update_pass_config", RUNNER)
    is_mended = server.source.says("_should_align_cudagraph_capture_sizes", RUNNER)
    if not is_checked or is_mended or not server.has_flashcomm or not server.drafts:
        return
    step, ranks = server.drafts + 1, server.size("tensor")
    if step % ranks and ranks % step and server.decodes_in_full_graphs:
        fitting = [k for k in range(1, 16) if not (k + 1) % ranks or not ranks % (k + 1)]
        yield error(
            "with sequence parallelism (FlashComm1), one of num_speculative_tokens + 1 "
            f"({step}) and --tensor-parallel-size ({ranks}) must divide the other",
            f"use {' or '.join(map(str, fitting[:4]))} drafts, or turn FlashComm1 off",
        )


def fused_experts(server: Server) -> Iterator[Finding]:
    mode = server.feature("enable_fused_mc2")
    overlaps = mode and server.feature("multistream_overlap_shared_expert")
    if overlaps and server.source.says("multistream_overlap_shared_expert to False", *PLATFORM):
        yield warning(
            "fused MC2 (enable_fused_mc2) switches multistream_overlap_shared_expert off",
            "remove one of them",
        )


def balance_scheduling(server: Server) -> Iterator[Finding]:
    is_on = server.feature("enable_balance_scheduling")
    is_refused = is_on and server.source.says("only supports PD-mixed mode", *PLATFORM)
    if is_refused and server.kv_role in ("kv_producer", "kv_consumer"):
        yield error(
            f"balance scheduling does not work on a {server.kv_role} node",
            "remove VLLM_ASCEND_BALANCE_SCHEDULING or enable_balance_scheduling",
        )


def recompute_scheduler(server: Server) -> Iterator[Finding]:
    if not server.feature("recompute_scheduler_enable") or server.kv_role == "kv_consumer":
        return
    cure = "keep it on decode nodes only, whose kv_role is kv_consumer"
    if server.kv_role == "kv_producer":
        if server.source.says("recompute_scheduler_enable is ignored", *PLATFORM):
            yield warning("recompute_scheduler_enable is ignored on a prefill node", cure)
    elif server.source.says("recompute_scheduler_enable can only", *PLATFORM):
        cause = "recompute_scheduler_enable is refused where prefill and decode share a node"
        yield error(cause, cure, absent=True)


def eager_and_graphs(server: Server) -> Iterator[Finding]:
    mode = server.launch.get(GRAPH_MODE, "NONE")
    sizes = server.launch.get("--compilation-config.cudagraph_capture_sizes")
    if server.launch.get("--enforce-eager") and (mode != "NONE" or sizes):
        yield warning(
            "--enforce-eager leaves the graph settings in --compilation-config with no effect",
            "remove one of them",
        )


def switch_of_the_release(server: Server) -> Iterator[Finding]:
    if server.is_rc3 and not server.launch.number("USE_MULTI_BLOCK_POOL", 0):
        cause = "on this release, DeepSeek-V4 needs USE_MULTI_BLOCK_POOL"
        yield error(cause, "export USE_MULTI_BLOCK_POOL=1", absent=True)
    if SWITCH in server.source.variables and server.launch.get(SWITCH, "0").strip() == "0":
        cause = f"this release applies its own DeepSeek-V4 patches only with {SWITCH}"
        yield error(cause, f"export {SWITCH}=1", absent=True)


def block_size(server: Server) -> Iterator[Finding]:
    given = server.launch.number("--block-size", server.block_size)
    if given != server.block_size:
        cause = f"--block-size {given} is replaced by {server.block_size}"
        sizes = "32, 64 or 128" if server.source.says("32, 64 or 128", *PLATFORM) else "128"
        yield warning(cause, f"use {sizes}")


def draft_block_size(server: Server) -> Iterator[Finding]:
    if str(server.draft_method).endswith("mtp"):
        for obstacle in block_obstacles(server.source.upstream, server.drafts, server.block_size):
            yield error(*obstacle.split(": "), absent=True)


def retention_interval(server: Server) -> Iterator[Finding]:
    flag, variable = _RETENTION
    setting = flag if flag in server.source.flags else variable
    if setting == flag or variable in server.source.variables:
        # From 0.30 on, the scheduler counts a compressed block in the tokens that it spans.
        step = server.block_size * (128 if setting == flag else 1)
        interval = server.launch.number(setting, 0)
        if interval < 0 or interval % step:
            cause = f"{setting} is {interval}, and not a multiple of the scheduler's block, {step}"
            yield error(cause, f"use {max(step, interval // step * step)}")


def fused_decode(server: Server) -> Iterator[Finding]:
    has_the_op = server.source.says("speculative_enable_dispatch_gmm_combine_decode", *PLATFORM)
    if not has_the_op or server.feature("enable_fused_mc2") != 2:
        return
    cause = "the decode op of fused MC2 = 2 applies no SwiGLU limit"
    if server.is_patched("swiglu-limit") or server.is_patched("routed-expert-limit"):
        yield warning(f"{cause}, so the overlay runs plain MC2 in its place", "use 1 or 0")
    else:
        yield error(f"{cause}, which changes the model's output", "use 1 or 0")


def kv_connectors(server: Server) -> Iterator[Finding]:
    connector = server.launch.document("--kv-transfer-config")
    is_checked = isinstance(connector, dict) and server.is_patched(kv_exchange.PATCH_NAME)
    if is_checked and kv_exchange.tag_of(server.overlay, vllm_config_of(server)):
        yield from (error(*obstacle) for obstacle in kv_exchange.obstacles(connector))


def rc3_limits(server: Server) -> Iterator[Finding]:
    if not server.is_rc3:
        return
    if server.launch.number("--max-num-batched-tokens", 128) < 128:
        cause = "this release cuts prompts only every 128 tokens"
        yield error(cause, "raise --max-num-batched-tokens to at least 128")


def prefix_cache(server: Server) -> Iterator[Finding]:
    launch, is_ring = server.launch, server.is_patched("ring-snapshots")
    is_paged = server.is_patched("partial-blocks")
    if not (is_ring or is_paged) or not launch.get("--enable-prefix-caching", True):
        return
    context_ranks = server.size("prefill-context") * server.size("decode-context")
    has_v2 = server.source.has(RUNNER) and launch.number("VLLM_USE_V2_MODEL_RUNNER", 0)
    unproved = {
        "a KV connector": "--kv-transfer-config" in launch.flags,
        "KV offloading": launch.get("--kv-offloading-size"),
        "KV cache events": launch.get("--kv-events-config.enable_kv_cache_events"),
        "context parallelism": context_ranks > 1 or server.feature("enable_dsa_cp"),
        "pipeline parallelism": server.size("pipeline") > 1,
        "--no-enable-chunked-prefill": is_ring and not launch.get("--enable-chunked-prefill", True),
        "enable_kv_tnd": is_ring and server.feature("enable_kv_tnd"),
        "another scheduler": is_paged and launch.get("--scheduler-cls"),
        "balance scheduling": is_paged and server.feature("enable_balance_scheduling"),
        "this release's V2 model runner": is_paged and has_v2,
        "--enable-return-routed-experts": is_paged and launch.get("--enable-return-routed-experts"),
        "an Ascend 950": is_paged and server.soc and server.soc.family == "A5",
    }
    for what in (name for name, is_set in unproved.items() if is_set):
        cure = f"go without that, or take prefix-cache out of {ENABLE}"
        yield error(f"prefix-cache has not been proved with {what}, and refuses it", cure)


def lossless_sampling(server: Server) -> Iterator[Finding]:
    if server.is_patched(LOSSLESS_CHECK):
        for each in inexact_settings(server.launch.get, server.drafts, server.source.upstream):
            yield error(*each)


FOR_ANY_MODEL = (
    *(loading_in_threads, flashcomm_needs_ranks, drafts_under_sequence_parallelism),
    *(fused_experts, balance_scheduling, recompute_scheduler, eager_and_graphs),
)
FOR_V4 = (
    *(flashcomm_needs_expert_parallel, context_parallel_attention, switch_of_the_release),
    *(block_size, draft_block_size, retention_interval, rc3_limits, prefix_cache),
    *(fused_decode, kv_connectors),
    lossless_sampling,
)

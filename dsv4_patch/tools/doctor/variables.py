"""Checks a launch's environment variables."""

import re
from collections.abc import Collection, Iterator

from dsv4_patch.chat.revision import REVISION_VARIABLE
from dsv4_patch.launch.shell.unknown import origins
from dsv4_patch.overlay.settings import ENABLE, SKIP, SWITCH
from dsv4_patch.tools.doctor.finding import Finding, error, nearest, use_nearest, warning
from dsv4_patch.tools.doctor.server import EXTRA, FEATURES, Server

_OURS = {SWITCH, ENABLE, SKIP, REVISION_VARIABLE}
# An inherited variable is looked at only if it is meant for vllm.
_FOR_VLLM = ("VLLM_", "USE_MULTI_", "ASCEND_A3_")
# Other software reads these, and its source is not searched. Only a near miss is reported.
_OTHERS_FAMILIES = re.compile(
    r"(?i:\w*proxy)$|\w*(PATH|HOME)$|TZ$|LANG$|(HCCL|OMP|LD|LC|PYTORCH|TORCH\w*|TRITON|GLOO|ACL|ATB"
    r"|MOONCAKE|MC|MMC|RAY|HF|MODELSCOPE|MALLOC|MKL|OPENBLAS|CUDA|NCCL|TOKENIZERS)_|PYTHON"
)
_OTHERS = {
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING"),
    *("ASCEND_BUFFER_POOL", "ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"),
    *("ASCEND_LOCAL_COMM_RES", "ASCEND_GLOBAL_RESOURCE_CONFIG", "ASCEND_AGGREGATE_ENABLE"),
    *("ASCEND_GLOBAL_LOG_LEVEL", "ASCEND_SLOG_PRINT_TO_STDOUT", "ASCEND_TRANSPORT_PRINT"),
    *("HCCL_BUFFSIZE", "HCCL_IF_IP", "HCCL_SOCKET_IFNAME", "HCCL_OP_EXPANSION_MODE"),
    *("HCCL_EXEC_TIMEOUT", "HCCL_CONNECT_TIMEOUT", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"),
    *("OMP_NUM_THREADS", "OMP_PROC_BIND", "PYTORCH_NPU_ALLOC_CONF", "ACL_OP_INIT_MODE"),
    *("TASK_QUEUE_ENABLE", "CPU_AFFINITY_CONF", "COMBINED_ENABLE", "LD_PRELOAD"),
    *("TRITON_ALWAYS_COMPILE", "TRITON_ALL_BLOCKS_PARALLEL", "TRITON_CACHE_DIR"),
}
_NEAR_MISS = 0.93
_BECAME_FLAGS = {
    "VLLM_TORCH_PROFILER_DIR": "--profiler-config",
    "VLLM_PREFIX_CACHE_RETENTION_INTERVAL": "--prefix-cache-retention-interval",
}
_RETIRED = {
    *("USE_MULTI_BLOCK_POOL", "USE_MULTI_GROUPS_KV_CACHE", "ASCEND_A3_ENABLE"),
    *("VLLM_USE_V1", "VLLM_RPC_TIMEOUT", "VLLM_ASCEND_ENABLE_DSPARK"),
}


def check_variables(server: Server, used_by_script: Collection[str]) -> Iterator[Finding]:
    launch, source = server.launch, server.source
    inherited = (name for name in launch.environment if name.startswith(_FOR_VLLM))
    names = [name for name in dict.fromkeys((*launch.variables, *inherited)) if name not in _OURS]
    doubtful = [name for name in names if name not in _OTHERS and not _OTHERS_FAMILIES.match(name)]
    read = source.reads_variables(*doubtful)
    for name in names:
        if name in source.variables:
            yield from _check_number(name, launch.environment[name], source.variables[name])
        elif name not in doubtful:
            if name not in _OTHERS and (meant := nearest(name, _OTHERS, _NEAR_MISS)):
                yield warning(f"{name} looks like a misspelling of {meant}", f"use {meant}")
        elif name not in read and (name.startswith(_FOR_VLLM) or name not in used_by_script):
            yield warning(f"{name} is not read by this vllm or vllm-ascend", _cure(server, name))
    for name in sorted(launch.unexported - set(used_by_script)):
        if name in {*_OURS, *_OTHERS, *source.variables}:
            yield warning(f"{name} is set but not exported, so vllm never sees it", "export it")


def _check_number(name: str, value: str, kind: str | None) -> Iterator[Finding]:
    try:
        if kind and not origins(value):
            {"int": int, "float": float}[kind](value)
    except ValueError:
        cure = "give a number, such as 1 for on and 0 for off"
        yield error(f"{name} goes through {kind}(), which raises for {value!r}", cure)


def _cure(server: Server, name: str) -> str:
    source = server.source
    for key, (newest, *older) in FEATURES.items():
        if name in older and source.reads_variables(newest):
            return f"it is now {newest}"
        if name in (newest, *older) and key in source.keys:
            return f"what it switched on is lost: set {key} in {EXTRA}"
    if _BECAME_FLAGS.get(name) in source.flags:
        return f"it is now the flag {_BECAME_FLAGS[name]}"
    if name in _RETIRED:
        return "it is left over from another image: remove it"
    return use_nearest(name, (*source.variables, *_OURS, *_OTHERS), cutoff=0.85)

"""Checks a launch's environment variables."""

import re
from collections.abc import Iterator

from dsv4_patch.checkpoint.revision import REVISION_VARIABLE
from dsv4_patch.launch.facts import FEATURE_VARIABLES
from dsv4_patch.launch.finding import Finding, error, warning
from dsv4_patch.launch.options import ADDITIONAL_CONFIG
from dsv4_patch.launch.rule import rule
from dsv4_patch.launch.shell.unknown import origins
from dsv4_patch.overlay.settings import ENABLE, SKIP, SWITCH
from dsv4_patch.tools.doctor.facts import DoctorFacts
from dsv4_patch.tools.doctor.wording import nearest, use_nearest

_OURS = {SWITCH, ENABLE, SKIP, REVISION_VARIABLE}
# An inherited variable is looked at only if it is meant for vllm.
_FOR_VLLM = ("VLLM_", "USE_MULTI_", "ASCEND_A3_")
# Other software reads these variables, and its source is not searched.
# So only a likely typo is reported.
_OTHER_SOFTWARE_PATTERN = re.compile(
    r"(?i:\w*proxy)$|\w*(PATH|HOME)$|TZ$|LANG$|(HCCL|OMP|LD|LC|PYTORCH|TORCH\w*|TRITON|GLOO|ACL|ATB"
    r"|MOONCAKE|MC|MMC|RAY|HF|MODELSCOPE|MALLOC|MKL|OPENBLAS|CUDA|NCCL|TOKENIZERS)_|PYTHON"
)
_OTHER_SOFTWARE = {
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_VISIBLE_DEVICES",
    "ASCEND_LAUNCH_BLOCKING",
    "ASCEND_BUFFER_POOL",
    "ASCEND_CONNECT_TIMEOUT",
    "ASCEND_TRANSFER_TIMEOUT",
    "ASCEND_LOCAL_COMM_RES",
    "ASCEND_GLOBAL_RESOURCE_CONFIG",
    "ASCEND_AGGREGATE_ENABLE",
    "ASCEND_GLOBAL_LOG_LEVEL",
    "ASCEND_SLOG_PRINT_TO_STDOUT",
    "ASCEND_TRANSPORT_PRINT",
    "HCCL_BUFFSIZE",
    "HCCL_IF_IP",
    "HCCL_SOCKET_IFNAME",
    "HCCL_OP_EXPANSION_MODE",
    "HCCL_EXEC_TIMEOUT",
    "HCCL_CONNECT_TIMEOUT",
    "GLOO_SOCKET_IFNAME",
    "TP_SOCKET_IFNAME",
    "OMP_NUM_THREADS",
    "OMP_PROC_BIND",
    "PYTORCH_NPU_ALLOC_CONF",
    "ACL_OP_INIT_MODE",
    "TASK_QUEUE_ENABLE",
    "CPU_AFFINITY_CONF",
    "COMBINED_ENABLE",
    "LD_PRELOAD",
    "TRITON_ALWAYS_COMPILE",
    "TRITON_ALL_BLOCKS_PARALLEL",
    "TRITON_CACHE_DIR",
}
_NEAR_MISS = 0.93
_BECAME_FLAGS = {
    "VLLM_TORCH_PROFILER_DIR": "--profiler-config",
    "VLLM_PREFIX_CACHE_RETENTION_INTERVAL": "--prefix-cache-retention-interval",
}
_RETIRED = {
    "USE_MULTI_BLOCK_POOL",
    "USE_MULTI_GROUPS_KV_CACHE",
    "ASCEND_A3_ENABLE",
    "VLLM_USE_V1",
    "VLLM_RPC_TIMEOUT",
    "VLLM_ASCEND_ENABLE_DSPARK",
}


@rule(needed_with=None)
def variables(facts: DoctorFacts) -> Iterator[Finding]:
    used_by_script = facts.script_variables
    launch, release = facts.options, facts.release
    inherited = (name for name in launch.environment if name.startswith(_FOR_VLLM))
    names = [name for name in dict.fromkeys((*launch.variables, *inherited)) if name not in _OURS]
    doubtful = [
        name
        for name in names
        if name not in _OTHER_SOFTWARE and not _OTHER_SOFTWARE_PATTERN.match(name)
    ]
    read = release.reads_variables(*doubtful)
    for name in names:
        if name in release.variables:
            yield from _check_number(name, launch.environment[name], release.variables[name])
        elif name not in doubtful:
            if name not in _OTHER_SOFTWARE and (
                meant := nearest(name, _OTHER_SOFTWARE, _NEAR_MISS)
            ):
                yield warning(f"{name} looks like a misspelling of {meant}", f"use {meant}")
        elif name not in read and (name.startswith(_FOR_VLLM) or name not in used_by_script):
            yield warning(f"{name} is not read by this vllm or vllm-ascend", _fix_for(facts, name))
    for name in sorted(launch.unexported - set(used_by_script)):
        if name in {*_OURS, *_OTHER_SOFTWARE, *release.variables}:
            yield warning(f"{name} is set but not exported, so vllm never sees it", "export it")


def _check_number(name: str, value: str, kind: str | None) -> Iterator[Finding]:
    try:
        if kind and not origins(value):
            {"int": int, "float": float}[kind](value)
    except ValueError:
        fix = "give a number, such as 1 for on and 0 for off"
        yield error(f"{name} goes through {kind}(), which raises for {value!r}", fix)


def _fix_for(facts: DoctorFacts, name: str) -> str:
    release = facts.release
    for key, (newest, *older) in FEATURE_VARIABLES.items():
        if name in older and release.reads_variables(newest):
            return f"it is now {newest}"
        if name in (newest, *older) and key in release.keys:
            return f"what it switched on is lost: set {key} in {ADDITIONAL_CONFIG}"
    if _BECAME_FLAGS.get(name) in release.flags:
        return f"it is now the flag {_BECAME_FLAGS[name]}"
    if name in _RETIRED:
        return "it is left over from another image: remove it"
    return use_nearest(name, (*release.variables, *_OURS, *_OTHER_SOFTWARE), cutoff=0.85)

"""Defeats of the patches to the KV cache, the scheduler and KV transfers."""

import json
from functools import partial

from devkit.server import mtp
from devkit.soak_plan import CONNECTOR
from support.defeats import Defeat

_CORE = "vllm/v1/engine/core.py"
_SCHEDULER = "vllm/v1/core/sched/scheduler.py"
_RUNNER = "vllm_ascend/worker/model_runner_v1.py"
_PATCHES = "vllm_ascend/patch/platform"
_TRANSFERS = "vllm_ascend/distributed/kv_transfer"
_MOONCAKE = f"{_TRANSFERS}/kv_p2p/mooncake_hybrid_connector.py"
_on_26 = partial(Defeat, stack="0.26.0rc1")

DEFEATS = [
    # `partial-blocks` would leave the copies to vllm, which has none.
    Defeat(
        "paged-copies",
        "0.23.0",
        "vllm_ascend/core/single_type_kv_cache_manager.py",
        old="CompressAttentionManager",
        new="CompressedManager",
        said="scheduler_output.kv_cache_block_copies",
    ),
    # The manager keeps its ratio under another name, so the patch would cut no group.
    Defeat(
        "surplus-blocks",
        "0.23.0",
        "vllm_ascend/core/single_type_kv_cache_manager.py",
        old="self.compress_ratio",
        new="self.tokens_per_entry",
        said="comes with blocks for",
        server="twin",
    ),
    Defeat(
        "async-window",
        "0.20.2rc1",
        "vllm/v1/core/kv_cache_manager.py",
        old="self.coordinator.remove_skipped_blocks(\n",
        new="for each in self.coordinator.single_type_managers: each.remove_skipped_blocks(\n",
        said="a window is freed",
        server="twin",
    ),
    # The coordinator looks compressed groups up with vllm's own manager.
    Defeat(
        "compressed-hashes",
        "0.20.2rc1",
        f"{_PATCHES}/patch_kv_cache_coordinator.py",
        old="manager_cls.find_longest_cache_hit(",
        new="(manager_cls.__base__ if isinstance(spec, FullAttentionSpec) else manager_cls)"
        ".find_longest_cache_hit(",
        said="its probe fails even with the patch",
        server="twin",
    ),
    # Only a step's declared fields reach the workers.
    _on_26(
        "partial-blocks",
        file="vllm/v1/core/sched/output.py",
        old="class SchedulerOutput:\n",
        new="class SchedulerOutput:\n"
        "    def __getstate__(self):\n"
        "        return {name: getattr(self, name) for name in self.__dataclass_fields__}\n",
        said="a hit lacks the KV",
        server="twin",
    ),
    _on_26(
        "partial-blocks",
        file=_SCHEDULER,
        old="self.kv_cache_manager.free(request)",
        new="self.kv_cache_manager.coordinator.free(request.request_id)",
        said="does not hear that a request has ended",
        server="twin",
    ),
    Defeat(
        "partial-blocks",
        "0.35.0rc1",
        "vllm/v1/worker/gpu/model_runner.py",
        old="scheduler_output.kv_cache_block_copies",
        new="self.pending_block_copies",
        said="does not make the block copies",
        server="twin",
    ),
    _on_26(
        "dummy-steps",
        file=_RUNNER,
        old="blk_table.slot_mapping.gpu[",
        new="self.slot_mappings[kv_cache_gid][",
        said="blk_table.slot_mapping.gpu",
    ),
    # The receiving thread logs a failed transfer, and does not raise.
    _on_26(
        "failed-loads",
        file=_MOONCAKE,
        old='raise RuntimeError(f"Mooncake transfer failed, ret: {ret}")',
        new="return",
        said="if ret < 0",
    ),
    _on_26(
        "failed-pool-loads",
        file=f"{_TRANSFERS}/kv_pool/ascend_store/pool_worker.py",
        old="= record_failed_blocks(",
        new="= self._blocks_with_errors(",
        said="record_failed_blocks",
    ),
    _on_26(
        "pool-windows",
        file=f"{_TRANSFERS}/kv_pool/ascend_store/kv_transfer.py",
        old="self._skip_null_blocks(req_meta, group_id)",
        new="False",
        said="_skip_null_blocks",
    ),
    _on_26(
        "aborted-pool-loads",
        file=f"{_TRANSFERS}/kv_pool/ascend_store/pool_worker.py",
        old="meta.loading_req_ids",
        new="meta.awaited_loads",
        said="meta.loading_req_ids",
    ),
    Defeat(
        "recompute-scheduler",
        "0.23.0",
        "vllm_ascend/core/recompute_scheduler.py",
        old="recomputed_reqs.append(",
        new="self.sent_back.append(",
        said="recomputed_reqs.append",
    ),
    _on_26(
        "forced-reset",
        file=_CORE,
        old="        if self.scheduler.has_requests():\n",
        new="        if self.scheduler.has_unfinished_requests():\n",
        said="self.scheduler.has_requests()",
    ),
    # vllm's own scheduler still makes the call, but the one that runs does not.
    _on_26(
        "late-notices",
        file=f"{_PATCHES}/patch_kv_delivery_preemption.py",
        old="self._update_from_kv_xfer_finished(kv_connector_output)",
        new="self._finish_transfers(kv_connector_output)",
        said="has its own update_from_output",
        server="scripted",
        flags=("--kv-transfer-config", json.dumps(CONNECTOR)),
    ),
    _on_26(
        "longest-request",
        file="vllm/v1/core/kv_cache_utils.py",
        old="partial(_max_memory_usage_bytes_from_groups, vllm_config, groups)",
        new="partial(max_memory_usage_bytes, vllm_config, [g.kv_cache_spec for g in groups])",
        said="upstream has not called",
        server="scripted",
    ),
    # The runner no longer keeps the size that the operator gave.
    _on_26(
        "one-process",
        file=_RUNNER,
        old="self.block_size = vllm_config.cache_config.block_size",
        new="self.block_size = 128",
        said="self.block_size =",
    ),
    # Without the mark, the connector would drop a second token.
    _on_26(
        "repeated-prefill",
        file=_MOONCAKE,
        old='params["_p_side_truncated"] = True',
        new="pass",
        said="_p_side_truncated",
    ),
    _on_26(
        "padding-limit",
        file=f"{_PATCHES}/patch_kv_delivery_preemption.py",
        old="self.num_spec_tokens > 0 and self.dynamic_sd_lookup is None",
        new="self.num_spec_tokens > 0",
        said="pads requests even under dynamic speculation",
        server="scripted",
        flags=mtp(1),
    ),
    # The fence is lifted later, outside the call that the patch wraps.
    _on_26(
        "pipeline-fence",
        file=f"{_PATCHES}/patch_pp_mtp.py",
        old="request.next_decode_eligible_step = 0",
        new="self.fences_to_lift.append(request)",
        said="request.next_decode_eligible_step = 0",
    ),
    _on_26(
        "kv-agreement",
        file="vllm/v1/request.py",
        old="cache_salt=request.cache_salt,",
        new="cache_salt=request.sampling_params.cache_salt,",
        said="cache_salt=request.cache_salt",
    ),
]

"""Each distinct mix of features in the A2 and A3 recipes of V4-Flash's tutorials.

A row has two ranks where its recipe has several. A row for a prefill or decode node has no
connector. `test_recipes.py` checks the table against each release's tutorial.
"""

import json
from typing import NamedTuple

from devkit.stacks import RC3
from devkit.twin import W8A8, without_passes

PREFILL, DECODE = "kv_producer", "kv_consumer"


class Recipe(NamedTuple):
    name: str
    releases: tuple[str, ...]
    # Any of dp, tp, pcp and pp.
    parallel: str
    # The speculative method, and its number of tokens.
    drafter: tuple[str, int] | None
    block_size: int = 128
    # The keys that are switched on in --additional-config.
    keys: tuple[str, ...] = ()
    # NAME=value
    variables: tuple[str, ...] = ()
    role: str | None = None
    caches_prefixes: bool = True
    drafts_in_graphs: bool = False
    # No recipe sets these. They are for the tests of other layouts.
    is_eager: bool = False
    more_flags: tuple[str, ...] = ()
    ratios: tuple[int, ...] = ()

    @property
    def has_graphs(self):
        return self.role != PREFILL and not self.is_eager

    @property
    def environment(self):
        return dict(each.split("=") for each in self.variables)

    @property
    def written_with(self):
        """The options for the checkpoint writer."""
        has_dspark = self.drafter and self.drafter[0] == "dspark"
        options = ("--w8a8", "--dspark") if has_dspark else ("--w8a8",)
        if not self.ratios:
            return options
        layers = len(self.ratios)
        config = {"num_hidden_layers": layers, "compress_ratios": [*self.ratios, 0]}
        if has_dspark:
            config["compress_ratios"] += (0, 0)
            config["dspark_target_layer_ids"] = list(range(layers - 3, layers))
        return (*options, "--config", json.dumps(config))

    def flags_on_twin(self, release):
        """The twin has no MC2, no npugraph_ex, and not the ops that the fusion passes look for."""
        also_off = () if release == RC3 else ("enable_npugraph_ex", "fuse_muls_add")
        plain = self._replace(keys=tuple(key for key in self.keys if key != FUSED_MC2))
        return plain.flags(release, enable_cpu_binding=False, **without_passes(*also_off))

    def flags(self, release, **additional):
        """`additional` goes into --additional-config."""
        flags = [*W8A8, "--enable-expert-parallel", "--block-size", str(self.block_size)]
        for kind in self.parallel.split():
            flags += (f"-{kind}", "2")
        if self.drafter:
            method, tokens = self.drafter
            drafter = {"method": method, "num_speculative_tokens": tokens}
            if release != RC3 and not self.drafts_in_graphs:
                drafter["enforce_eager"] = True
            flags += ("--speculative-config", json.dumps(drafter))
        flags += ("--additional-config", json.dumps(dict.fromkeys(self.keys, True) | additional))
        if self.has_graphs:
            flags += ("--compilation-config", '{"cudagraph_mode": "FULL_DECODE_ONLY"}')
        else:
            flags.append("--enforce-eager")
        # Later releases have it by default.
        if release == RC3 and self.role != PREFILL:
            flags.append("--async-scheduling")
        if not self.caches_prefixes:
            flags.append("--no-enable-prefix-caching")
        return (*flags, *self.more_flags)


V13, V23, V26, V30, V35 = (
    (each,) for each in (RC3, "0.23.0", "0.26.0rc1", "0.30.0rc2", "0.35.0rc1")
)
MTP_1, MTP_2, DSPARK_5, DSPARK_7 = ("mtp", 1), ("mtp", 2), ("dspark", 5), ("dspark", 7)
DSA_CP, FLASHCOMM, FUSED_MC2 = "enable_dsa_cp", "enable_flashcomm1", "enable_fused_mc2"
OVERLAP, SHARED_DP = "multistream_overlap_shared_expert", "enable_shared_expert_dp"
FLASHCOMM_SET, FUSED_MC2_SET = "VLLM_ASCEND_ENABLE_FLASHCOMM1=1", "VLLM_ASCEND_ENABLE_FUSED_MC2=1"
RETENTION = "VLLM_PREFIX_CACHE_RETENTION_INTERVAL=4096"
_NO_CACHE = {"caches_prefixes": False}
_DECODE = {"role": DECODE, **_NO_CACHE}

# fmt: off
RECIPES = (
    Recipe("a2", V13, "tp", MTP_1, 128, (OVERLAP,)),
    Recipe("a3", V13, "dp tp", MTP_1, 128, (), (FLASHCOMM_SET, FUSED_MC2_SET)),
    Recipe("a3-prefill", V13, "dp", MTP_1, role=PREFILL, **_NO_CACHE),
    Recipe("a3-decode", V13, "dp", MTP_2, 128, (), (FUSED_MC2_SET,), **_DECODE),

    Recipe("a2", V23, "tp", MTP_1, 128, (DSA_CP, OVERLAP), (FLASHCOMM_SET,), **_NO_CACHE),
    Recipe("a3", V23, "dp tp", MTP_1, 128, (OVERLAP,), (FLASHCOMM_SET,)),
    Recipe("a3-prefill", V23, "dp tp", MTP_1, 128, (DSA_CP, SHARED_DP), (FLASHCOMM_SET,), PREFILL,
           **_NO_CACHE),
    Recipe("a2-prefill", V23 + V26 + V30, "dp", MTP_1, 128, (SHARED_DP,), role=PREFILL),
    Recipe("a2-decode", V23 + V26 + V30, "dp", MTP_1, 128, (OVERLAP,), **_DECODE),

    Recipe("a2", V26, "tp", MTP_1, 128, (DSA_CP, FLASHCOMM, OVERLAP), **_NO_CACHE),
    Recipe("a2-dspark", V26 + V30 + V35, "tp", DSPARK_7),
    Recipe("a3", V26, "dp tp", MTP_1, 32, (FLASHCOMM, OVERLAP), (RETENTION,)),
    Recipe("a3-dspark", V26, "dp tp", DSPARK_7, 128, (DSA_CP, FLASHCOMM, OVERLAP), (RETENTION,)),
    Recipe("a3-prefill", V26, "dp tp", MTP_1, 32, (DSA_CP, FLASHCOMM, SHARED_DP), (RETENTION,),
           PREFILL),
    Recipe("a3-decode", V26 + V30, "dp", MTP_1, 32, (OVERLAP,), **_DECODE),
    Recipe("a3-dspark-prefill", V26 + V30, "dp tp", DSPARK_5, 32, (DSA_CP, FLASHCOMM),
           (RETENTION, FUSED_MC2_SET), PREFILL),
    Recipe("a3-dspark-decode", V26 + V30, "dp", DSPARK_5, 32, (OVERLAP,), **_DECODE),

    Recipe("a2", V30, "tp", MTP_1, 128, (DSA_CP, OVERLAP), **_NO_CACHE),
    Recipe("a3", V30, "dp tp", MTP_1, 32, (OVERLAP,), (RETENTION,)),
    Recipe("a3-dspark", V30, "dp tp", DSPARK_7, 32, (DSA_CP, OVERLAP), (RETENTION,)),
    Recipe("a3-prefill", V30, "dp tp", MTP_1, 32, (DSA_CP, SHARED_DP), (RETENTION,), PREFILL),

    Recipe("a3-dspark", V35, "dp pcp", DSPARK_7, 32, (OVERLAP,)),
    Recipe("a2-dspark-prefill", V35, "dp pcp", DSPARK_5, 32, role=PREFILL),
    Recipe("a3-dspark-prefill", V35, "dp pcp", DSPARK_5, 32, (FUSED_MC2,), role=PREFILL),
    Recipe("dspark-decode", V35, "dp", DSPARK_5, 32, (OVERLAP,), drafts_in_graphs=True, **_DECODE),
    Recipe("a2-dspark-pool-decode", V35, "dp", DSPARK_5, 32, (OVERLAP,), role=DECODE,
           drafts_in_graphs=True),
)
# fmt: on
# One engine with a KV pool. A block of 32 entries keeps the chats short.
POOLED = Recipe("pooled", (), "", MTP_1, 32, is_eager=True)


def recipes_of(release):
    return {each.name: each for each in RECIPES if release in each.releases}

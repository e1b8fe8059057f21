"""Logs what the `prefix-cache` group would save, as a V4 server starts without it."""

from collections.abc import Mapping
from multiprocessing import parent_process
from typing import Any

from dsv4_patch.overlay.start_up import logger
from dsv4_patch.patches._adapters.config import VllmConfig
from dsv4_patch.patches._servers import runs_v4


def log_prefix_cache_hint(given: Mapping[str, Any], config: VllmConfig) -> None:
    """`given` has the fields of vllm's EngineArgs from before it built the config."""
    # Each of several API servers builds the config again.
    if not runs_v4(config) or parent_process():
        return
    try:
        from dsv4_patch.launch.prefix_hint import prefix_cache_hint
        from dsv4_patch.patches._live_facts import ConfigFacts, EngineOptions

        facts = ConfigFacts(EngineOptions(given), config)
        # 0.13.0rc3 turns prefix caching off, unless the group is on.
        chosen = {"enable_prefix_caching": given["enable_prefix_caching"] is not False}
        facts.options = EngineOptions({**facts.options.fields, **chosen})
        if hint := prefix_cache_hint(facts, config.cache_config.enable_prefix_caching):
            logger.info("dsv4-patch hint: %s", hint)
    # A hint must not stop a server.
    except Exception:
        logger.debug("dsv4-patch could not tell what prefix-cache would save", exc_info=True)

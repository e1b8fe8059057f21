"""Has the real scheduler preempt a request on cue, whichever process it is in.

A request gives `preempt_after` in `vllm_xargs`. Once it has generated that many tokens, it gets no
more blocks until it has been preempted.
"""

from functools import cache, wraps

from wrapt import register_post_import_hook


def obey_cues():
    # An import now would come before vllm-ascend's patches to the names that the module imports.
    register_post_import_hook(_watch_new_requests, "vllm.v1.engine.core")


def _watch_new_requests(module):
    add = module.EngineCore.add_request

    @wraps(add)
    def add_request(core, *args, **kwargs):
        _refuse_blocks_on_cue(core.scheduler.kv_cache_manager)
        return add(core, *args, **kwargs)

    module.EngineCore.add_request = add_request


@cache
def _refuse_blocks_on_cue(manager):
    """This wraps the live method, as the prefix cache does not always call the class's."""
    allocate = manager.allocate_slots

    @wraps(allocate)
    def allocate_slots(request, *args, **kwargs):
        cue = (request.sampling_params.extra_args or {}).get("preempt_after")
        if cue and request.num_output_tokens >= cue and not request.num_preemptions:
            return None
        return allocate(request, *args, **kwargs)

    manager.allocate_slots = allocate_slots

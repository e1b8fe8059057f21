"""Makes the overlay's variables known to vllm, and hands them to the workers that Ray starts.

vllm copies variables into a Ray worker only once it runs, which is too late for an import hook.
"""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from dsv4_patch.checkpoint.revision import REVISION_VARIABLE
from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.settings import ENABLE, SKIP, SWITCH
from dsv4_patch.patches._servers import speaks_v4

patch = Patch(
    "variables",
    symptom="Ray workers run unpatched, and vllm warns of unknown variables.",
    releases={"vllm": ">=0.13.0"},
    upstream="none; it is part of the overlay",
    delete_when="never",
    affects=speaks_v4,
    carries_settings=True,
)

_VARIABLES = (SWITCH, ENABLE, SKIP, REVISION_VARIABLE)
# vllm passes registered variables to Ray's data-parallel engines, before they start.
patch.uses("vllm.envs:environment_variables")
for _name in _VARIABLES:
    patch.registers("vllm.envs:environment_variables", _name, partial(os.getenv, _name))
patch.relies_on("vllm.v1.executor.ray_executor", "self._init_workers_ray(...)", optional=True)
patch.relies_on("vllm.v1.executor.ray_executor_v2", "self._build_runtime_env()", optional=True)


@patch.wraps(
    "vllm.v1.executor.ray_executor:RayDistributedExecutor._init_workers_ray",
    pinned=False,
    optional=True,
)
def start_workers(start: Callable[..., Any], *args: Any, **actor_options: Any) -> Any:
    runtime_env = _with_our_variables(actor_options.get("runtime_env", {}))
    return start(*args, **actor_options | {"runtime_env": runtime_env})


@patch.wraps(
    "vllm.v1.executor.ray_executor_v2:RayExecutorV2._build_runtime_env", pinned=False, optional=True
)
def build_runtime_env(build: Callable[..., Any], executor: Any) -> Any:
    return _with_our_variables(build(executor))


def _with_our_variables(runtime_env: dict[str, Any]) -> dict[str, Any]:
    """Adds our variables. An unset one is sent as empty, to override the node's own value."""
    ours = {name: os.environ.get(name, "") for name in _VARIABLES}
    return {**runtime_env, "env_vars": {**runtime_env.get("env_vars", {}), **ours}}

"""vllm plugins, for what must hold before any worker starts."""

import os
import pickle
from copy import copy
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from dsv4_twin.ops.contract import EXACT


def platform_without_ascend():
    return None if find_spec("vllm_ascend") else "dsv4_twin.platform.ScriptedPlatform"


def allow_quantised_fp32():
    if EXACT:
        from vllm.config import VllmConfig

        look_up = VllmConfig._get_quantization_config

        def as_if_in_bf16(model_config, load_config):
            model_config = copy(model_config)
            model_config.dtype = torch.bfloat16
            return look_up(model_config, load_config)

        VllmConfig._get_quantization_config = staticmethod(as_if_in_bf16)


def allow_the_v2_runner():
    """vllm refuses it without Triton. The twin's interpreter runs its kernels."""
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1":
        import_module("vllm.config.vllm").HAS_TRITON = True


def preempt_on_cue():
    if os.environ.get("DSV4_TWIN_PREEMPTS") == "1":
        from dsv4_twin.preemption import obey_cues

        obey_cues()


def remember_inspections():
    """vllm starts another Python to look at each of vllm-ascend's models, at every launch.

    That is half of a launch's time. One that is to spawn its engine still does so.
    """
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") != "fork" or not find_spec("vllm_ascend"):
        return
    from vllm import envs
    from vllm.model_executor.models.registry import _LazyRegisteredModel

    inspect = _LazyRegisteredModel.inspect_model_cls

    def inspect_once(model):
        key = (model, find_spec("vllm_ascend").origin, os.environ.get("USE_MULTI_BLOCK_POOL"))
        path = Path(envs.VLLM_CACHE_ROOT, "inspections", sha256(repr(key).encode()).hexdigest())
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (draft := path.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(inspect(model)))
            draft.replace(path)
        return pickle.loads(path.read_bytes())

    _LazyRegisteredModel.inspect_model_cls = inspect_once

"""Adds `--tokenizer-mode deepseek_v4`."""

from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from dsv4_patch.patches._adapters.serving import InputProcessor
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend.before_v4._declaration import registry_patch, vllm_registers_v4

if TYPE_CHECKING:
    from dsv4_patch.patches.frontend.before_v4._tokenizer import V4Chat

_REGISTRY = "vllm.tokenizers.registry"

patch = registry_patch(
    "tokenizer-mode",
    symptom="--tokenizer-mode deepseek_v4 is unknown, and V4 has no chat template.",
    upstream="https://github.com/vllm-project/vllm-ascend/issues/8875",
    table=f"{_REGISTRY}:TokenizerRegistry.tokenizers",
    entry="_tokenizer:V4Chat",
    not_needed_if=(vllm_registers_v4(_REGISTRY),),
)
patch.relies_on(_REGISTRY, "TokenizerRegistry.load_tokenizer_cls(tokenizer_mode)")
patch.uses("vllm.tokenizers.hf:CachedHfTokenizer.from_pretrained")
patch.uses("vllm.v1.engine.input_processor:InputProcessor.__init__", "vllm_config")


@patch.wraps("vllm.engine.arg_utils:EngineArgs.add_cli_args", pinned=False)
def list_in_help(
    add_cli_args: Callable[..., ArgumentParser], parser: ArgumentParser
) -> ArgumentParser:
    parser = add_cli_args(parser)
    option: Any = parser._option_string_actions["--tokenizer-mode"]
    option.metavar = sorted([*option.metavar, V4_FLAG_VALUE])
    line = f'- "{V4_FLAG_VALUE}" will write DeepSeek-V4 prompts.\n\n'
    option.help = option.help.replace("- Other custom", f"{line}- Other custom")
    return parser


@patch.wraps("vllm.v1.engine.input_processor:InputProcessor.__init__", pinned=False)
def detect_revision(
    init: Callable[..., None], processor: InputProcessor, *args: Any, **kwargs: Any
) -> None:
    """Gives the tokenizer the model's config. vllm first has both here, before it loads weights."""
    init(processor, *args, **kwargs)
    config = processor.vllm_config
    if config.model_config.tokenizer_mode == V4_FLAG_VALUE and processor.tokenizer is not None:
        cast("V4Chat", processor.tokenizer).use_checkpoint(config)

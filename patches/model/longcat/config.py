"""Builds LongCat's config from its architecture name.

Neither vllm nor transformers knows Lite's `model_type`, and some LongCat configs have none. For
plain Flash, transformers counts each layer twice, and vllm would build that many layers.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv4_patch.models.longcat import FLASH, LITE
from dsv4_patch.patches._checkpoint import config_in
from dsv4_patch.patches.model.longcat import FLASH_MODEL, longcat_patch

if TYPE_CHECKING:
    from transformers import LongcatFlashConfig

patch = longcat_patch(
    "longcat-config",
    symptom="LongCat's config needs remote code, or gives a model with the wrong layers.",
)
patch.assumes(f"{FLASH_MODEL}:FlashConfig")


@patch.wraps("vllm.transformers_utils.config:HFConfigParser.parse")
def parse_longcat(
    parse: Callable[..., Any], parser: object, model: str | Path, *args: Any, **kwargs: Any
) -> Any:
    config = _longcat_config(model, kwargs.get("revision"))
    return (config.to_dict(), config) if config else parse(parser, model, *args, **kwargs)


@patch.wraps("vllm.tokenizers.hf:CachedHfTokenizer.from_pretrained")
def pass_the_config_to_the_tokenizer(
    load: Callable[..., Any], cls: type, model: str | Path, *args: Any, **kwargs: Any
) -> Any:
    # Without a config, transformers would read config.json again, and fail in the same way.
    if config := _longcat_config(model, kwargs.get("revision")):
        kwargs["config"] = config
    return load(cls, model, *args, **kwargs)


def _longcat_config(model: str | Path, revision: str | None) -> LongcatFlashConfig | None:
    """Returns the config of a LongCat, or None for any other model."""
    keys = config_in(model, revision)
    architectures = keys.get("architectures") or ()
    if FLASH not in architectures and LITE not in architectures:
        return None
    from dsv4_patch.models.longcat.configs import config_from

    return config_from(keys, is_lite=LITE in architectures)

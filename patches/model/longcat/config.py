"""Neither vllm nor transformers knows Lite's model type, and a LongCat's config may name none.

transformers' class for plain Flash also counts each layer twice, and vllm would build them all.
"""

from collections.abc import Callable
from typing import Any

from dsv4_patch.patches._checkpoint import config_in
from dsv4_patch.patches.model.longcat._declaration import FLASH, FLASH_MODEL, LITE, longcat_patch

patch = longcat_patch(
    "longcat-config",
    symptom="LongCat's config needs remote code, or gives a model with the wrong layers.",
)
patch.assumes(f"{FLASH_MODEL}:FlashConfig")


@patch.wraps("vllm.transformers_utils.config:HFConfigParser.parse")
def parse_longcat(
    parse: Callable[..., Any], parser: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    config = _longcat_config(model, kwargs.get("revision"))
    return (config.to_dict(), config) if config else parse(parser, model, *args, **kwargs)


@patch.wraps("vllm.tokenizers.hf:CachedHfTokenizer.from_pretrained")
def give_it_to_the_tokenizer(
    load: Callable[..., Any], cls: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """Otherwise transformers reads it again, in its own way."""
    if config := _longcat_config(model, kwargs.get("revision")):
        kwargs["config"] = config
    return load(cls, model, *args, **kwargs)


def _longcat_config(model: Any, revision: str | None) -> Any:
    keys = config_in(model, revision)
    architectures = keys.get("architectures") or ()
    if FLASH not in architectures and LITE not in architectures:
        return None
    from dsv4_patch.patches.model.longcat._configs import config_from

    return config_from(keys, is_lite=LITE in architectures)

"""How engines that exchange KV tell whether their caches hold the same values.

An engine's *tag* names its patches that change those values. Stock has none.
"""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dsv4_patch.overlay.overlay import Overlay

Params = dict[str, Any]

PATCH_NAME = "kv-agreement"
TAG_KEY = "dsv4_patch_kv"
# Every connector loads a prefill node's KV only if the request's kv_transfer_params have this.
_LOADS = "do_remote_prefill"
# With these, the decode node hears nothing from the prefill node but the KV itself.
_PUSHING = (
    *("MooncakeLayerwiseConnector", "MooncakePushConnector", "SfaRemoteD2HConnector"),
    *("NixlPushConnector", "MoRIIOConnector"),
)
_UCM_HASHER = "integration/vllm/request_hasher.py"


def tag_of(overlay: Overlay, config: object) -> str:
    """The tag of the engine with this VllmConfig. The overlay's version is no part of it."""
    changing = (each for each in overlay.patches if each.changes_kv and each.affects(config))
    return ",".join(sorted(each.name for each in changing if overlay.fits(each)))


def seal(handoff: Params, tag: str) -> Params:
    """Returns a prefill node's kv_transfer_params in a form from which stock loads nothing.

    The other fields stay, so that any patched decode node can release the blocks.
    """
    return handoff | {_LOADS: False, TAG_KEY: tag} if tag and handoff.get(_LOADS) else handoff


def unseal(params: Params) -> None:
    if TAG_KEY in params:
        params[_LOADS] = True


def foreign_tag(params: Params | None, tag: str) -> str | None:
    """The tag of the KV that these unsealed params would load, if it is not `tag`."""
    if not params or not params.get(_LOADS):
        return None
    theirs = str(params.get(TAG_KEY, ""))
    return None if theirs == tag else theirs


def salted(cache_salt: str | None, tag: str) -> str:
    """A cache salt under which a pool's keys are those of engines with this tag alone."""
    return f"{TAG_KEY}={tag};{cache_salt or ''}"


def obstacles(connector: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """For each connector in a --kv-transfer-config that can carry no tag: the cause and a cure."""
    name, extra = connector.get("kv_connector"), connector.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, Mapping) else {}
    children = extra.get("connectors")
    for child in children if isinstance(children, list) else ():
        if isinstance(child, Mapping):
            yield from obstacles(child)
    is_pushing = name in _PUSHING or (name == "MooncakeConnectorV2" and extra.get("use_layerwise"))
    # vllm's own, whose proxy writes the decode node's params. vllm-ascend has a class of that name.
    is_vllms = name == "MooncakeConnector" and not connector.get("kv_connector_module_path")
    if is_pushing or is_vllms:
        yield (
            f"with {name} as it is set up here, a decode node cannot tell whether its KV comes "
            "from a patched engine",
            "use MooncakeHybridConnector, or on 0.13.0rc3 MooncakeConnectorV1",
        )
    elif str(name).startswith("UCMConnector") and _ucm_ignores_salts():
        yield (
            "this UCM keys its pool on tokens alone, so patched and stock engines would share KV",
            "install UCM 0.8.0 or later",
        )


def _ucm_ignores_salts() -> bool:
    """Read from its files, as importing it patches vllm."""
    spec = find_spec("ucm")
    folders = (spec and spec.submodule_search_locations) or ()
    return bool(folders) and not any(Path(each, _UCM_HASHER).exists() for each in folders)

"""Refuses a KV connector through which an engine could get wrong KV, and not know it."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dsv4_patch.cache.kv_exchange import tag_of
from dsv4_patch.launch.connectors import POOL_CONNECTOR, connectors_in
from dsv4_patch.launch.facts import LaunchFacts
from dsv4_patch.launch.finding import Finding, error
from dsv4_patch.launch.options import KV_TRANSFER_CONFIG
from dsv4_patch.launch.rule import Stage, rule, v4
from dsv4_patch.overlay.matching import State

_PATCH = "kv-agreement"
# With these connectors, a decode node gets nothing from the prefill node except the KV itself.
_PUSHING_CONNECTORS = (
    "MooncakeLayerwiseConnector",
    "MooncakePushConnector",
    "MoRIIOConnector",
    "NixlPushConnector",
    "SfaRemoteD2HConnector",
)
_POOL_PATCH = "failed-pool-loads"
_UCM_HASHER = "integration/vllm/request_hasher.py"


def _known_model_or_v4(facts: LaunchFacts) -> bool | None:
    return bool(facts.architectures) or facts.is_v4


@rule(_known_model_or_v4, enforced_by=_PATCH, needed_with=None)
def untagged_connector(facts: LaunchFacts) -> Iterator[Finding]:
    connector = facts.options.document(KV_TRANSFER_CONFIG)
    if isinstance(connector, dict) and tag_of(facts.overlay, facts.vllm_config):
        skip = facts.overlay.settings.also_skipping([_PATCH])
        for found in connector_errors(connector):
            yield error(
                found.cause, f"{found.fix}. If all engines have the same patches, set {skip}"
            )


@rule(v4, enforced_by="failed-loads", stage=Stage.ARGUMENTS)
def pool_that_hides_failures(facts: LaunchFacts) -> Iterator[Finding]:
    connectors = connectors_in(facts.options.document(KV_TRANSFER_CONFIG))
    if all(each.name != POOL_CONNECTOR for each in connectors):
        return
    verdict = facts.overlay.verdict(facts.overlay.named(_POOL_PATCH))
    if verdict.state is State.UNSUPPORTED:
        skip = facts.overlay.settings.also_skipping([_POOL_PATCH])
        yield error(
            f"on this build, a request whose load from {POOL_CONNECTOR} fails "
            "would get a wrong reply",
            f"use vllm-ascend 0.21.0rc1 or later. To take that risk, set {skip}",
        )


def connector_errors(connector: Mapping[str, Any]) -> Iterator[Finding]:
    """Yields an error for each connector in a --kv-transfer-config that cannot carry a tag."""
    for each in connectors_in(connector):
        yield from _errors_of(*each)


def _errors_of(name: object, extra: Mapping[str, Any], module: object) -> Iterator[Finding]:
    is_layerwise = name == "MooncakeConnectorV2" and extra.get("use_layerwise")
    # With vllm's own class of this name, the proxy writes the decode node's parameters.
    is_from_vllm = name == "MooncakeConnector" and not module
    if name in _PUSHING_CONNECTORS or is_layerwise or is_from_vllm:
        yield error(
            f"with {name} as it is set up here, a decode node cannot tell whether its KV comes "
            "from a patched engine",
            "use MooncakeHybridConnector, or on 0.13.0rc3 MooncakeConnectorV1",
        )
    elif str(name).startswith("UCMConnector") and _ucm_ignores_salts():
        yield error(
            "this UCM keys its pool on tokens alone, so patched and stock engines would share KV",
            "install UCM 0.8.0 or later",
        )


def _ucm_ignores_salts() -> bool:
    """Looks at UCM's files, since importing UCM patches vllm."""
    spec = find_spec("ucm")
    folders = (spec and spec.submodule_search_locations) or ()
    return bool(folders) and not any(Path(each, _UCM_HASHER).exists() for each in folders)

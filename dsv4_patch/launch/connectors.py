"""Lists the connectors in a --kv-transfer-config."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

POOL_CONNECTOR = "AscendStoreConnector"


class Connector(NamedTuple):
    # Each is as the launch gives it, so it may have any type.
    name: object
    extra_config: Mapping[str, Any]
    module: object


def connectors_in(config: object) -> Iterator[Connector]:
    """Yields the connectors that a MultiConnector holds, and then the connector itself."""
    if not isinstance(config, Mapping):
        return
    extra = config.get("kv_connector_extra_config")
    extra = extra if isinstance(extra, Mapping) else {}
    children = extra.get("connectors")
    for child in children if isinstance(children, list) else ():
        yield from connectors_in(child)
    yield Connector(config.get("kv_connector"), extra, config.get("kv_connector_module_path"))

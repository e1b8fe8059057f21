"""The flags, variables and keys that this install reads, judged from its source."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from importlib.util import find_spec

from dsv4_patch.overlay.declaration import Seam, Symbol
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.tools.doctor.schema import Classes, Flag, classes_in, flags_in, strings_in

_CONFIG = "vllm_ascend.ascend_config"
_PARSERS = (
    "vllm.engine.arg_utils",
    "vllm.entrypoints.cli.serve",
    *(f"vllm.entrypoints.{folder}.cli_args" for folder in ("openai", "launchers", "common")),
)
_VARIABLES = ("vllm.envs:environment_variables", "vllm_ascend.envs:env_variables")
_KEY_READ = re.compile(
    rb"""add\w*_config\b[^"'\n]{0,40}?[(\[,]\s*["'](\w+)["']|["'](\w+)["'] in [\w.]*add\w*_config"""
)
_AS_NUMBER = re.compile(r"\b(int|float)\(os\.(?:getenv|environ)")


class Vocabulary:
    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._is_read: dict[str, bool] = {}

    def has(self, places: str) -> bool:
        return self.upstream.find(Seam.parse(places)) is not None

    def says(self, text: str, *modules: str) -> bool:
        """Such as the message of a check, which tells whether this release makes it."""
        return any(text in self.upstream.text(module) for module in modules)

    def registry(self, symbol: str) -> dict[str, ast.expr]:
        found = (getattr(each, "value", None) for each in self._definitions(symbol))
        return {
            str(key.value): value
            for table in found
            if isinstance(table, ast.Dict)
            for key, value in zip(table.keys, table.values, strict=True)
            if isinstance(key, ast.Constant)
        }

    @cached_property
    def partner_versions(self) -> set[str]:
        named = re.compile(rb'vllm_version_is\("(\d+\.\d+\.\d+)"')
        return {each.decode() for text in self._ascend_sources for each in named.findall(text)}

    @cached_property
    def configs(self) -> Classes:
        root = self.upstream.roots.get("vllm")
        files = root.glob("config/*.py") if root else ()
        return classes_in(self._definitions(*(f"vllm.config.{each.stem}" for each in files)))

    @cached_property
    def flags(self) -> dict[str, Flag]:
        """Empty if vllm's parser is not where any known release has it."""
        has_inverses = self.has("vllm.utils.argparse_utils:EnableDisableAction")
        found = flags_in(self._definitions(*_PARSERS), self.configs, has_inverses)
        return found if {"--port", "--tensor-parallel-size"} <= found.keys() else {}

    @cached_property
    def variables(self) -> dict[str, str | None]:
        """Those in either project's table, with `int` or `float` if they go through that."""
        tables = (self.registry(symbol).items() for symbol in _VARIABLES)
        readers = {name: ast.unparse(reader) for table in tables for name, reader in table}
        return {
            name: found[1] if (found := _AS_NUMBER.search(code)) and " if " not in code else None
            for name, code in readers.items()
        }

    def reads_variables(self, *names: str) -> set[str]:
        """Some are read outside the tables. All are looked for in one pass."""
        sought = {
            each for each in names if each not in self.variables and each not in self._is_read
        }
        self._is_read |= dict.fromkeys(sought, False)
        if sought:
            # Asking a table for a name that it no longer has reads nothing.
            quoted = re.compile(rb"""(getattr\(\w+, )?["'](\w+)["']""")
            spelt = [each.encode() for each in sought]
            for text in (*self._ascend_sources, *self._sources("vllm", b"environ", b"getenv")):
                if any(name in text for name in spelt):
                    found = {name.decode() for asks, name in quoted.findall(text) if not asks}
                    self._is_read |= dict.fromkeys(found & sought, True)
        return {each for each in names if each in self.variables or self._is_read[each]}

    @cached_property
    def ascend_configs(self) -> Classes:
        return classes_in(self._definitions(_CONFIG))

    @cached_property
    def validates_keys(self) -> bool:
        """From 0.30 on. Before, the class declares no fields, and fetches each key with `.get`."""
        return "enable_cpu_binding" in self.ascend_configs.get("AscendConfig", {})

    @cached_property
    def rejects_unknown_keys(self) -> bool:
        return self.validates_keys and find_spec("vllm_omni") is None

    @cached_property
    def keys(self) -> set[str]:
        """At the top of --additional-config."""
        if self.validates_keys:
            return {*self.ascend_configs["AscendConfig"], *self._keys_set_aside()} - {
                "model_config"
            }
        texts = (*self._ascend_sources, *self._sources("vllm", b"additional_config"))
        reads = (_KEY_READ.findall(text) for text in texts if b"additional_config" in text)
        return {b"".join(groups).decode() for each in reads for groups in each}

    @cached_property
    def inner_keys(self) -> set[str]:
        """A level down. Where classes declare no fields, every name that their code spells."""
        if self.validates_keys:
            return {key for fields in self.ascend_configs.values() for key in fields}
        (module,) = self._definitions(_CONFIG)
        parameters = {each.arg for each in ast.walk(module) if isinstance(each, ast.arg)}
        return parameters | strings_in(module)

    def mentions(self, key: str) -> bool:
        return any(f'"{key}"'.encode() in text for text in self._ascend_sources)

    def _keys_set_aside(self) -> set[str]:
        """vllm-ascend reads these itself, before its class validates the rest."""
        tables = self._definitions(
            f"{_CONFIG}:init_ascend_config._NON_USER_INPUT_KEYS",
            "vllm_ascend.observability.runtime_config:ADDITIONAL_CONFIG_STRIP_KEYS",
        )
        return {key for table in tables for key in strings_in(table)}

    def _definitions(self, *symbols: str) -> list[ast.AST]:
        return [node for each in symbols for node in self.upstream.definitions(Symbol.parse(each))]

    @cached_property
    def _ascend_sources(self) -> list[bytes]:
        return list(self._sources("vllm_ascend", b""))

    def _sources(self, package: str, *words: bytes) -> Iterator[bytes]:
        root = self.upstream.roots.get(package)
        texts = (path.read_bytes() for path in (root.rglob("*.py") if root else ()))
        return (text for text in texts if any(word in text for word in words))

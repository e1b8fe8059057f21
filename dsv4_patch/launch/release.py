"""What the installed vllm and vllm-ascend accept, read from their source without importing them."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property
from importlib.util import find_spec

from dsv4_patch.launch.schema import Classes, Flag, classes_in, flags_in, strings_in
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.seams import Seam, Symbol
from dsv4_patch.overlay.source import Upstream

_ASCEND_CONFIG = "vllm_ascend.ascend_config"
_PARSER_MODULES = (
    "vllm.engine.arg_utils",
    "vllm.entrypoints.cli.serve",
    *(f"vllm.entrypoints.{folder}.cli_args" for folder in ("openai", "launchers", "common")),
)
_KEY_READ = re.compile(
    rb"""add\w*_config\b[^"'\n]{0,40}?[(\[,]\s*["'](\w+)["']|["'](\w+)["'] in [\w.]*add\w*_config"""
)
_READ_AS_NUMBER = re.compile(r"\b(int|float)\(os\.(?:getenv|environ)")


class InstalledRelease:
    """Answers questions about the installed vllm and vllm-ascend, from their source.

    Each answer is worked out when it is first asked for, and then kept.
    """

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self._traits: dict[Trait, bool] = {}
        self._is_read: dict[str, bool] = {}

    def has(self, trait: Trait) -> bool:
        if trait not in self._traits:
            self._traits[trait] = trait.is_found(self.upstream)
        return self._traits[trait]

    def table(self, trait: Trait) -> dict[str, ast.expr]:
        """The entries of the dict that the trait names."""
        values = (getattr(each, "value", None) for each in self._code_of(trait))
        return {
            str(key.value): value
            for table in values
            if isinstance(table, ast.Dict)
            for key, value in zip(table.keys, table.values, strict=True)
            if isinstance(key, ast.Constant)
        }

    @cached_property
    def partner_versions(self) -> set[str]:
        """The versions of vllm for which vllm-ascend has special code."""
        named = re.compile(rb'vllm_version_is\("(\d+\.\d+\.\d+)"')
        return {each.decode() for text in self._ascend_sources for each in named.findall(text)}

    @cached_property
    def config_classes(self) -> Classes:
        root = self.upstream.roots.get("vllm")
        files = root.glob("config/*.py") if root else ()
        return classes_in(self._modules(*(f"vllm.config.{each.stem}" for each in files)))

    @cached_property
    def flags(self) -> dict[str, Flag]:
        """The flags of `vllm serve`. Empty if the parser is not where any known release has it."""
        has_inverses = self.has(Trait.ENABLE_AND_DISABLE_FLAGS)
        found = flags_in(self._modules(*_PARSER_MODULES), self.config_classes, has_inverses)
        return found if {"--port", "--tensor-parallel-size"} <= found.keys() else {}

    @cached_property
    def variables(self) -> dict[str, str | None]:
        """The variables in both projects' tables, each with `int` or `float` if it is read so."""
        entries = self.table(Trait.VLLM_VARIABLES) | self.table(Trait.ASCEND_VARIABLES)
        return {name: _number_type(ast.unparse(reader)) for name, reader in entries.items()}

    def reads_variables(self, *names: str) -> set[str]:
        """Returns the variables among `names` that upstream reads. One search finds them all."""
        sought = set(names) - self.variables.keys() - self._is_read.keys()
        self._is_read |= dict.fromkeys(sought, False)
        if sought:
            # `getattr(envs, "NAME", ...)` reads nothing once the name has left the table.
            quoted = re.compile(rb"""(getattr\(\w+, )?["'](\w+)["']""")
            encoded = [each.encode() for each in sought]
            for text in (*self._ascend_sources, *self._sources("vllm", b"environ", b"getenv")):
                if any(name in text for name in encoded):
                    found = {name.decode() for asks, name in quoted.findall(text) if not asks}
                    self._is_read |= dict.fromkeys(found & sought, True)
        return {each for each in names if each in self.variables or self._is_read[each]}

    @cached_property
    def ascend_config_classes(self) -> Classes:
        return classes_in(self._modules(_ASCEND_CONFIG))

    @property
    def validates_keys(self) -> bool:
        """Whether pydantic validates --additional-config, as it does from 0.30 on."""
        return self.has(Trait.DECLARES_ADDITIONAL_KEYS)

    @cached_property
    def rejects_unknown_keys(self) -> bool:
        return self.validates_keys and find_spec("vllm_omni") is None

    @cached_property
    def keys(self) -> set[str]:
        """The keys that are read at the top level of --additional-config."""
        if self.validates_keys:
            # vllm-ascend reads the keys in these tables itself, and validates the rest.
            tables = self._code_of(Trait.UNVALIDATED_KEYS) + self._code_of(Trait.OBSERVABILITY_KEYS)
            declared = set(self.ascend_config_classes["AscendConfig"])
            return declared.union(*map(strings_in, tables)) - {"model_config"}
        texts = (*self._ascend_sources, *self._sources("vllm", b"additional_config"))
        return {key for text in texts for key in _keys_read_in(text)}

    def reads_key(self, key: str) -> bool:
        """Whether `key` is in `keys`. One module reads most keys, so that is searched first."""
        text = b"" if self.validates_keys else self.upstream.text(_ASCEND_CONFIG).encode()
        return key in _keys_read_in(text) or key in self.keys

    @cached_property
    def nested_keys(self) -> set[str]:
        """The keys one level down. Before 0.30, this is every name that the config module uses."""
        if self.validates_keys:
            return {key for fields in self.ascend_config_classes.values() for key in fields}
        (module,) = self._modules(_ASCEND_CONFIG)
        parameters = {each.arg for each in ast.walk(module) if isinstance(each, ast.arg)}
        return parameters | strings_in(module)

    def mentions(self, name: str) -> bool:
        """Whether vllm-ascend has this name as a string anywhere."""
        return any(f'"{name}"'.encode() in text for text in self._ascend_sources)

    def _code_of(self, trait: Trait) -> list[ast.AST]:
        symbol = self.upstream.find(trait.value) if isinstance(trait.value, Seam) else None
        return self.upstream.definitions(symbol) if symbol else []

    def _modules(self, *names: str) -> list[ast.AST]:
        return [node for each in names for node in self.upstream.definitions(Symbol.parse(each))]

    @cached_property
    def _ascend_sources(self) -> list[bytes]:
        return list(self._sources("vllm_ascend", b""))

    def _sources(self, package: str, *words: bytes) -> Iterator[bytes]:
        """The package's files that contain any of the words."""
        root = self.upstream.roots.get(package)
        texts = (path.read_bytes() for path in (root.rglob("*.py") if root else ()))
        return (text for text in texts if any(word in text for word in words))


def _keys_read_in(source: bytes) -> set[str]:
    reads = _KEY_READ.findall(source) if b"additional_config" in source else []
    return {b"".join(groups).decode() for groups in reads}


def _number_type(code: str) -> str | None:
    found = _READ_AS_NUMBER.search(code)
    return found[1] if found and " if " not in code else None

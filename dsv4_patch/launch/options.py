"""The flags and environment variables of one launch, wherever they were read from."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

ADDITIONAL_CONFIG = "--additional-config"
SPECULATIVE_CONFIG = "--speculative-config"
KV_TRANSFER_CONFIG = "--kv-transfer-config"
# vllm reads 8k as 8,000, and 8K as 8,192.
SIZE_WITH_SUFFIX = re.compile(r"(\d{1,12}(?:\.\d+)?)([kKmMgG])")


class Unresolved(Exception):
    """The value that was asked for is unknown, or has the wrong type."""


class Options(ABC):
    """A setting's name is `--flag`, `--flag.key.key` for a key in a flag's JSON, or `VARIABLE`."""

    environment: Mapping[str, str]
    # Parts of the launch that could not be read, and that may hold more settings.
    gaps: Sequence[str] = ()

    @property
    @abstractmethod
    def model(self) -> str | None:
        """The model's folder, or its name on a hub."""

    @abstractmethod
    def document(self, flag: str) -> Any:
        """The value of a flag that takes JSON, or None if the flag is not given."""

    @abstractmethod
    def _flag(self, flag: str) -> Any:
        """A flag's value. A switch is True or False, and a flag that is not given is None."""

    def is_given(self, flag: str) -> bool:
        """Whether the flag is there, even if its value is unknown."""
        return self._flag(flag) is not None

    def get(self, setting: str, default: Any = None) -> Any:
        """A setting's value. Raises Unresolved if that is unknown."""
        flag, *keys = setting.split(".")
        if not flag.startswith("-"):
            value: Any = self.environment.get(setting)
        elif keys:
            value = self.document(flag)
            for key in keys:
                value = value.get(key) if isinstance(self.known(value), dict) else None
        else:
            value = self._flag(flag)
        return default if value is None else self.known(value)

    def number(self, setting: str, default: int) -> int:
        value = self.get(setting, default)
        if size := SIZE_WITH_SUFFIX.fullmatch(str(value)):
            base = 1024 if size[2].isupper() else 1000
            return int(float(size[1]) * base ** ("kmg".index(size[2].lower()) + 1))
        try:
            return int(value)
        except (TypeError, ValueError, OverflowError):
            raise Unresolved(setting) from None

    def known(self, value: Any) -> Any:
        """Returns `value`. A reader that has unknown values raises Unresolved for them here."""
        return value

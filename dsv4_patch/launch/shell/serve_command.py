"""Reads one `vllm serve` command as vllm's own parser would."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import yaml

from dsv4_patch.launch.options import SIZE_WITH_SUFFIX, Options, Unresolved
from dsv4_patch.launch.schema import inverse_of
from dsv4_patch.launch.shell.interpreter import Command
from dsv4_patch.launch.shell.unknown import UNKNOWN, origins, readable

_SHORT = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-q": "--quantization",
    "-cc": "--compilation-config",
    "-sc": "--speculative-config",
}
_FLAG = re.compile(r"--?[A-Za-z][^\s=]*(=.*)?", re.DOTALL)
_STRING_OR_TO_QUOTE = re.compile(
    rf'("(?:[^"\\]|\\.)*")|{UNKNOWN.pattern}|\b{SIZE_WITH_SUFFIX.pattern}\b'
)


class Launch(Options):
    """The options of a command in a script."""

    def __init__(self, command: Command, known_flags: Collection[str]) -> None:
        """`known_flags` are needed because vllm accepts any unambiguous prefix of a flag."""
        scope = command.scope
        self.line, self.folder = command.line, command.folder
        self.variables = scope.passed_on()
        self.unexported = {k for k, v in scope.assigned.items() if v and k not in scope.exported}
        inherited = {k: v for k, v in scope.inherited.items() if k not in scope.assigned}
        self.environment = inherited | self.variables
        self.gaps: list[str] = list(scope.unread)
        self.flags: dict[str, list[str]] = {}
        self.positionals: list[str] = []
        # Flags that were given twice with different values.
        self.repeated: set[str] = set()
        self._known_flags = known_flags
        self._documents: dict[str, Any] = {}
        self._read(command.arguments)
        if "--config" in self.flags:
            self._read_yaml()

    @property
    def model(self) -> str | None:
        return next(iter(self.flags.get("--model") or self.positionals), None)

    def document(self, flag: str) -> Any:
        """Raises Unresolved if the flag's value is not JSON."""
        if flag not in self._documents and self.flags.get(flag):
            try:
                self._documents[flag] = _json(self.flags[flag][0])
            except (ValueError, RecursionError) as error:
                raise Unresolved(getattr(error, "msg", "it nests too deeply")) from None
        return self._documents.get(flag)

    def settings(self) -> Iterator[tuple[str, Any]]:
        """Every setting that the script itself gives. Each key of a JSON flag is one setting."""
        yield from self.variables.items()
        for flag, values in self.flags.items():
            document = None
            with suppress(Unresolved):
                document = self.document(flag)
            if isinstance(document, dict):
                yield from _leaves(flag, document)
            else:
                yield flag, " ".join(values) if values else True

    def _flag(self, flag: str) -> Any:
        if flag in self.flags:
            return next(iter(self.flags[flag]), True)
        return None if self.flags.keys().isdisjoint(_opposites(flag)) else False

    def known(self, value: Any) -> Any:
        if origins(value):
            raise Unresolved(readable(value))
        return value

    def _read(self, words: Sequence[str]) -> None:
        starts = [index for index, word in enumerate(words) if _FLAG.fullmatch(word)]
        self.positionals = list(words[: starts[0]] if starts else words)
        self.positionals[1:] = self._without_gaps(self.positionals[1:])
        dotted: dict[str, dict[str, Any]] = {}
        for start, end in pairwise([*starts, len(words)]):
            name, equals, value = words[start].partition("=")
            flag, *keys = name.split(".")
            flag, values = self._in_full(flag), list(words[start + 1 : end])
            if equals:
                values.insert(0, value)
            values[1:] = self._without_gaps(values[1:])
            if origins(flag):
                self.gaps += origins(flag)
            elif keys and values:
                _put(dotted.setdefault(flag, {}), keys, values[0])
            else:
                self._set(flag, values)
        # vllm moves dotted flags to the end, where they replace the flag's whole JSON value.
        for flag, document in dotted.items():
            self._set(flag, [json.dumps(document, ensure_ascii=False)])

    def limit_values(self, flag: str, most: int) -> None:
        """Keeps a flag's first `most` values. The rest are the model, or stray arguments."""
        self.positionals += self._without_gaps(self.flags[flag][most:])
        del self.flags[flag][most:]

    def _without_gaps(self, words: Sequence[str]) -> list[str]:
        self.gaps += (readable(word) for word in words if UNKNOWN.fullmatch(word))
        return [word for word in words if not UNKNOWN.fullmatch(word)]

    def _in_full(self, flag: str) -> str:
        if re.fullmatch(r"-O\d?", flag):
            return "--optimization-level" if flag == "-O" else flag
        flag = _SHORT.get(flag) or flag.replace("_", "-")
        longer = [each for each in self._known_flags if each.startswith(flag)]
        return longer[0] if len(longer) == 1 and flag.startswith("--") else flag

    def _set(self, flag: str, values: list[str]) -> None:
        if self.flags.get(flag, values) != values:
            self.repeated.add(flag)
        for opposite in _opposites(flag):
            self.flags.pop(opposite, None)
        self.flags[flag] = values

    def _read_yaml(self) -> None:
        """Adds the flags in the --config file, except those that the command line gives."""
        name = "".join(self.flags["--config"][:1])
        try:
            entries = dict(yaml.safe_load((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError, yaml.YAMLError):
            self.gaps.append(f"--config {readable(name)}")
            return
        for key, value in entries.items():
            flag = self._in_full(f"--{key}")
            if self.flags.keys().isdisjoint((flag, *_opposites(flag))):
                if isinstance(value, dict):
                    self.flags[flag] = [json.dumps(value, default=str)]
                elif isinstance(value, list):
                    self.flags[flag] = list(map(str, value))
                elif value is not False and not (key == "model" and self.positionals):
                    self.flags[flag] = [] if value is True else [str(value)]


def _opposites(flag: str) -> list[str]:
    negated = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
    return [negated, *filter(None, [inverse_of(flag)])]


def _json(text: str) -> Any:
    """Parses JSON in which a whole value may be unknown, or a size such as 10k, as a string."""
    return json.loads(_STRING_OR_TO_QUOTE.sub(lambda found: found[1] or f'"{found[0]}"', text))


def _put(document: dict[str, Any], keys: Sequence[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(document.get(key), dict):
            document[key] = {}
        document = document[key]
    value: Any = text.split(",") if keys[-1].endswith("+") else text
    with suppress(ValueError, TypeError, RecursionError):
        value = json.loads(value)
    document[keys[-1].removesuffix("+")] = value


def _leaves(prefix: str, document: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in document.items():
        if isinstance(value, dict) and value:
            yield from _leaves(f"{prefix}.{key}", value)
        else:
            yield f"{prefix}.{key}", value

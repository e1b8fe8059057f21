"""Walks a script's syntax tree, and finds each `vllm serve` with the variables that it would get.

Conditions are not evaluated. Every branch is walked, and a variable that differs between branches
becomes unknown.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tree_sitter import Node

from dsv4_patch.launch.shell.scope import Scope
from dsv4_patch.launch.shell.syntax import first_error, parse, text_of
from dsv4_patch.launch.shell.unknown import origins, readable, unknown
from dsv4_patch.launch.shell.words import Words

LARGEST_SCRIPT = 256 * 1024
_MOST_STEPS = 50_000
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_MENTION_BUT_NEVER_RUN = {"echo", "printf", "grep", "pgrep", "pkill", "killall", "logger", ":"}
_SELDOM_FAIL = {"cd", "source", ".", "export", "set", "mkdir", "echo", "ulimit"}
# These scripts come with CANN and ATB, and set only their own paths.
_VENDORS_SCRIPTS = {"set_env.sh", "set_env.bash", "setenv.bash"}


class ScriptError(Exception):
    pass


class Command(NamedTuple):
    line: int | None
    # The words after `vllm serve`.
    arguments: list[str]
    scope: Scope
    folder: Path


class Script:
    def __init__(self, environment: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        self.commands: list[Command] = []
        self.words = Words()
        self.has_crlf = False
        self.unparsed_lines: list[int] = []
        # Flags that the shell would take for a command, by line.
        self.stranded: dict[int, str] = {}
        self._scope = Scope(environment, arguments or None)
        self._functions: dict[str, Node] = {}
        self._folder, self._home = Path(), Path()
        self._steps = 0
        # While a sourced file or a string is walked, this is the script's line that led there.
        self._outer_line: int | None = None

    @classmethod
    def read(
        cls, path: Path, environment: Mapping[str, str], arguments: Sequence[str] = ()
    ) -> "Script":
        script = cls(environment, arguments)
        script._home = path.parent
        try:
            script._run_text(script._load(path), script._scope)
        except RecursionError:
            raise ScriptError(f"{path} nests too deeply, or calls itself") from None
        if not script.commands:
            lines = script.unparsed_lines
            cause = f"; line {lines[0]} cannot be parsed as shell" if lines else ""
            raise ScriptError(f"{path} has no `vllm serve` command{cause}")
        return script

    @classmethod
    def of_command(cls, words: Sequence[str], environment: Mapping[str, str]) -> "Script":
        """Reads one command. The result has no commands if the words start no server."""
        script = cls(environment)
        script._start(list(words), script._scope, None)
        return script

    def _load(self, path: Path) -> str:
        try:
            with path.open("rb") as file:
                content = file.read(LARGEST_SCRIPT + 1)
        except OSError as error:
            raise ScriptError(f"{path} cannot be read: {error.strerror}") from None
        if len(content) > LARGEST_SCRIPT:
            raise ScriptError(f"{path} is over {LARGEST_SCRIPT // 1024} KiB, so it is not a script")
        if b"\0" in content:
            raise ScriptError(f"{path} is not a shell script in UTF-8")
        self.has_crlf |= b"\r\n" in content
        return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")

    def _run_text(self, text: str, scope: Scope, from_line: int | None = None) -> None:
        outer, self._outer_line = self._outer_line, from_line
        self._count(len(text) // 20)
        root = parse(text)
        if node := first_error(root):
            self.unparsed_lines.append(self._line(node))
        self._run(root, scope)
        self._outer_line = outer

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise ScriptError(f"the script takes over {_MOST_STEPS:,} steps to follow")

    def _line(self, node: Node) -> int:
        return self._outer_line or node.start_point[0] + 1

    def _run(self, node: Node, scope: Scope) -> None:
        self._count(1)
        children = node.named_children
        if node.type == "command":
            self._command(node, scope)
        elif node.type == "redirected_statement" and children[0].type == "command":
            # The parser gives a redirection all the words that follow it.
            later = (each.children_by_field_name("destination")[1:] for each in children[1:])
            self._command(children[0], scope, [word for words in later for word in words])
        elif node.type == "variable_assignment":
            self._assign(node, scope)
        elif node.type == "declaration_command":
            self._declare(node, scope)
        elif node.type == "unset_command":
            scope.assigned |= dict.fromkeys(map(text_of, children), ())
            scope.exported.difference_update(map(text_of, children))
        elif node.type == "function_definition":
            self._functions[text_of(children[0])] = node.child_by_field_name("body") or node
        elif node.type in ("subshell", "pipeline"):
            self._run_all(children, scope.copy())
        elif node.type == "list" and not _goes_on(node):
            self._run(children[0], scope)
            self._run_any([children[1:], []], scope)
        elif node.type == "if_statement":
            others = [[each] for each in children if each.type in ("elif_clause", "else_clause")]
            first = children[: len(children) - len(others)]
            if children[-1].type != "else_clause":
                others.append([])
            self._run_any([first, *others], scope)
        elif node.type == "case_statement":
            self._run_any([*([each] for each in children if each.type == "case_item"), []], scope)
        elif node.type in ("for_statement", "c_style_for_statement", "while_statement"):
            self._loop(node, scope)
        else:
            self._run_all(children, scope)

    def _run_all(self, nodes: Iterable[Node], scope: Scope) -> None:
        for node in nodes:
            self._run(node, scope)

    def _run_any(self, branches: Sequence[Sequence[Node]], scope: Scope) -> None:
        self._count(len(branches) * len(scope.assigned) // 20)
        outcomes = [scope.copy() for _ in branches]
        for nodes, outcome in zip(branches, outcomes, strict=True):
            self._run_all(nodes, outcome)
        scope.merge(outcomes)

    def _loop(self, node: Node, scope: Scope) -> None:
        head = text_of(node).partition("\n")[0]
        for name in re.findall(r"^for\W+(\w+)", head):
            scope.assign(name, unknown(f"${name}"))
        self._run_any([node.children_by_field_name("body"), []], scope)

    def _assign(self, node: Node, scope: Scope) -> str:
        name, *values = node.named_children
        variable = text_of(name).partition("[")[0]
        before = (scope.look_up(variable) or ()) if node.children[1].type == "+=" else ()
        if name.type == "subscript":
            scope.assign(variable, unknown(f"${variable}"))
        elif values and values[0].type == "array":
            scope.assign(variable, *before, *self._split(values[0].named_children, scope))
        else:
            added = (self.words.whole(each, scope) for each in values)
            scope.assign(variable, "".join((*before[:1], *added)))
        return variable

    def _declare(self, node: Node, scope: Scope) -> None:
        exports = node.children[0].type == "export"
        for child in node.named_children:
            if child.type == "variable_assignment":
                names = [self._assign(child, scope)]
            elif child.type == "variable_name":
                names = [text_of(child)]
            else:
                names = []
                for word in self._split([child], scope):
                    exports |= word.startswith("-") and "x" in word
                    if found := _ASSIGNMENT.fullmatch(word):
                        scope.assign(found[1], found[2])
                        names.append(found[1])
                    elif origins(word):
                        scope.unread += (readable(word),)
            if exports:
                scope.exported.update(names)

    def _split(self, nodes: Iterable[Node], scope: Scope) -> list[str]:
        words = (each for each in nodes if each.type != "comment")
        return [word for node in words for word in self.words.split(node, scope)]

    def _command(self, node: Node, scope: Scope, later: Sequence[Node] = ()) -> None:
        parts = [each for each in node.named_children if not each.type.endswith("_redirect")]
        prefixes = [each for each in parts if each.type == "variable_assignment"]
        words = self._split([*parts[len(prefixes) :], *later], scope)
        if prefixes:
            scope = scope.copy()
            scope.exported.update([self._assign(each, scope) for each in prefixes])
        if words:
            self._start(words, scope, self._line(node))

    def _start(self, words: list[str], scope: Scope, line: int | None) -> None:
        name, *rest = words
        if name.startswith("--") and line:
            self.stranded[line] = readable(name.partition("=")[0])
        elif name in self._functions:
            outer, scope.arguments = scope.arguments, rest
            self._run(self._functions[name], scope)
            scope.arguments = outer
        elif name in ("source", ".") and rest:
            self._source(rest[0], scope, line)
        elif name == "set":
            switches = (each for each in rest if re.fullmatch(r"[-+]\w*a\w*", each))
            scope.exports_all = next((each[0] == "-" for each in switches), scope.exports_all)
            scope.arguments = None if "--" in rest else scope.arguments
        elif name == "shift" and scope.arguments is not None:
            scope.arguments = None if rest else scope.arguments[1:]
        elif name == "read":
            scope.assigned |= {each: (unknown(f"${each}"),) for each in rest if each.isidentifier()}
        elif name == "cd" and rest:
            self._folder /= rest[-1]
        elif name == "eval":
            self._run_text(" ".join(rest), scope, line)
        elif name not in _MENTION_BUT_NEVER_RUN:
            self._find_server(words, scope, line)

    def _source(self, name: str, scope: Scope, line: int | None) -> None:
        if PurePosixPath(name).name in _VENDORS_SCRIPTS:
            return
        places = (folder / name for folder in (self._folder, self._home))
        if path := next((each for each in places if each.is_file()), None):
            self._run_text(self._load(path), scope, line)
        else:
            scope.unread += (readable(name),)

    def _find_server(self, words: list[str], scope: Scope, line: int | None) -> None:
        """Records a `vllm serve`, even behind a wrapper such as nohup, env, numactl or docker."""
        scope, previous = scope.copy(), ""
        for index, word in enumerate(words):
            program = PurePosixPath(previous).name
            is_vllm = program in ("vllm", "vllm.entrypoints.cli.main") or origins(previous)
            if (is_vllm and word == "serve") or word.endswith(".openai.api_server"):
                self.commands.append(Command(line, words[index + 1 :], scope, self._folder))
                return
            if program in ("bash", "sh") and re.fullmatch(r"-\w*c", word):
                self._run_text("".join(words[index + 1 : index + 2]), scope, line)
                return
            if found := _ASSIGNMENT.fullmatch(word):
                scope.assign(found[1], found[2])
                scope.exported.add(found[1])
            previous = word


def _goes_on(node: Node) -> bool:
    """Whether the right side of an `&&` can be assumed to run."""
    return node.children[1].type == "&&" and _succeeds(node.children[0])


def _succeeds(node: Node) -> bool:
    if node.type == "list":
        return _goes_on(node) and _succeeds(node.children[-1])
    return node.type == "variable_assignment" or text_of(node).split()[0] in _SELDOM_FAIL

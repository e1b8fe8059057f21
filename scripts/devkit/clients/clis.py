"""The coding agents, run headless.

Each gets the settings of docs/clients.md. Beyond those it is only told to send no telemetry, to
look for no update, and to use its tools without asking.
"""

import base64
import json
import os
import shlex
import sys
from abc import abstractmethod
from pathlib import Path
from typing import Any

from devkit.cache import REPO
from devkit.clients.client import Client, Done
from devkit.clients.install import from_npm, node_folder
from devkit.clients.page import settings
from devkit.clients.reply import Call
from devkit.clients.workspace import Workspace

_MCP_SERVER = (sys.executable, str(REPO / "tests/clients/mcp_server.py"))
_MCP_SERVERS = {"mcpServers": {"shop": {"command": _MCP_SERVER[0], "args": _MCP_SERVER[1:]}}}


class Cli(Client):
    # A pattern under node_modules.
    program: str

    def install(self) -> Path:
        return min(from_npm(self.name, *self.packages).glob(self.program))

    def set_up(self, workspace: Workspace, with_mcp: bool = False) -> None:
        workspace.variables["PATH"] = f"{node_folder()}{os.pathsep}{os.defpath}"
        self._configure(workspace, settings(self.title, workspace.window), with_mcp)

    def converse(self, workspace: Workspace, *questions: str) -> Done:
        self.set_up(workspace)
        for index, question in enumerate(questions):
            done = self.ask(workspace, question, resume=index > 0)
            if done.returncode:
                break
        return done

    @abstractmethod
    def _configure(self, workspace: Workspace, documented: str, with_mcp: bool) -> None: ...

    @abstractmethod
    def ask(
        self, workspace: Workspace, question: str, resume: bool = False, image: Path | None = None
    ) -> Done: ...

    def load_mcp_tool(self, name: str) -> Call | None:
        """The call that shows the model an MCP tool's schema, if it is not listed at first."""
        return None

    def call_mcp_tool(self, call: Call) -> Call:
        return call


class ClaudeCode(Cli):
    name, title = "claude-code", "Claude Code"
    packages = ("@anthropic-ai/claude-code@2.1.358",)
    program = "@anthropic-ai/claude-code-linux-*/claude"
    main_tool = "Bash"
    rewrites = ("changes arguments", "changes a message")

    def _configure(self, workspace: Workspace, documented: str, with_mcp: bool) -> None:
        exports = (word for word in shlex.split(documented, comments=True) if word != "export")
        workspace.variables |= dict(word.split("=", 1) for word in exports)
        if workspace.window < 65536:
            # As the page says to.
            del workspace.variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]
        for name in ("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"):
            workspace.variables[name] = "1"
        allowed = {"permissions": {"allow": ["Bash", "Edit", "mcp__shop"]}}
        workspace.write_in_home(".claude/settings.json", json.dumps(allowed))
        workspace.write_in_home(".claude.json", json.dumps(_MCP_SERVERS if with_mcp else {}))

    def ask(
        self, workspace: Workspace, question: str, resume: bool = False, image: Path | None = None
    ) -> Done:
        command: list[str | Path] = [self.install(), "--print", *_if(resume, "--continue")]
        if not image:
            return workspace.run(command, question)
        data = base64.b64encode(image.read_bytes()).decode()
        content = [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": data},
            },
            {"type": "text", "text": question},
        ]
        command += ["--input-format=stream-json", "--output-format=stream-json", "--verbose"]
        message = {"type": "user", "message": {"role": "user", "content": content}}
        return workspace.run(command, f"{json.dumps(message)}\n")

    def read(self, path: Path) -> Call:
        return Call("Read", {"file_path": str(path)})

    def edit(self, path: Path, old: str, new: str) -> Call:
        return Call("Edit", {"file_path": str(path), "old_string": old, "new_string": new})

    def shell(self, command: str) -> Call:
        return Call("Bash", {"command": command})

    def load_mcp_tool(self, name: str) -> Call:
        return Call("ToolSearch", {"query": f"select:mcp__shop__{name}"})


class Codex(Cli):
    name, title = "codex", "Codex"
    packages = ("@openai/codex@0.177.4",)
    program = ".bin/codex"
    main_tool = "exec_command"

    def _configure(self, workspace: Workspace, documented: str, with_mcp: bool) -> None:
        lines = [
            "check_for_update_on_startup = false",
            "analytics.enabled = false",
            "feedback.enabled = false",
            'sandbox_mode = "workspace-write"',
        ]
        if with_mcp:
            lines.append(f"mcp_servers.shop.command = {json.dumps(_MCP_SERVER[0])}")
            lines.append(f"mcp_servers.shop.args = {json.dumps(_MCP_SERVER[1:])}")
        workspace.write_in_home(".codex/config.toml", "\n".join([*lines, documented]))

    def ask(
        self, workspace: Workspace, question: str, resume: bool = False, image: Path | None = None
    ) -> Done:
        options = [*_if(resume, "resume", "--last"), *_if(image, f"--image={image}")]
        return workspace.run([self.install(), "exec", *options, "--skip-git-repo-check", question])

    def read(self, path: Path) -> Call:
        return self.shell(f"cat {path.name}")

    def edit(self, path: Path, old: str, new: str) -> Call:
        patch = f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{old}\n+{new}\n*** End Patch"
        return self.shell(f"apply_patch <<'EOF'\n{patch}\nEOF")

    def shell(self, command: str) -> Call:
        return Call("exec_command", {"cmd": command})


class Opencode(Cli):
    name = title = "opencode"
    packages = ("opencode-ai@1.19.5",)
    program = "opencode-linux-*/bin/opencode"
    main_tool = "bash"

    def _configure(self, workspace: Workspace, documented: str, with_mcp: bool) -> None:
        config = json.loads(documented) | {"autoupdate": False, "share": "disabled"}
        if with_mcp:
            config["mcp"] = {"shop": {"type": "local", "command": _MCP_SERVER}}
        workspace.write_in_home(".config/opencode/opencode.json", json.dumps(config))
        workspace.variables["OPENCODE_DISABLE_MODELS_FETCH"] = "1"

    def ask(
        self, workspace: Workspace, question: str, resume: bool = False, image: Path | None = None
    ) -> Done:
        options = [*_if(resume, "--continue"), *_if(image, f"--file={image}")]
        return workspace.run([self.install(), "run", *options], question)

    def read(self, path: Path) -> Call:
        return Call("read", {"filePath": str(path)})

    def edit(self, path: Path, old: str, new: str) -> Call:
        return Call("edit", {"filePath": str(path), "oldString": old, "newString": new})

    def shell(self, command: str) -> Call:
        return Call("bash", {"command": command})


class QwenCode(Cli):
    name = title = "qwen-code"
    packages = ("@qwen-code/qwen-code@0.24.4",)
    program = ".bin/qwen"
    main_tool = "agent"
    rewrites = ("changes reasoning", "changes a message", "drops a message")

    def _configure(self, workspace: Workspace, documented: str, with_mcp: bool) -> None:
        config: dict[str, Any] = json.loads(documented) | (_MCP_SERVERS if with_mcp else {})
        config["general"] = {"enableAutoUpdate": False}
        config["privacy"] = {"usageStatisticsEnabled": False}
        workspace.write_in_home(".qwen/settings.json", json.dumps(config))

    def ask(
        self, workspace: Workspace, question: str, resume: bool = False, image: Path | None = None
    ) -> Done:
        question = f"@{image.name} {question}" if image else question
        return workspace.run([self.install(), "--yolo", *_if(resume, "--continue"), question])

    def read(self, path: Path) -> Call:
        return Call("read_file", {"file_path": str(path)})

    def edit(self, path: Path, old: str, new: str) -> Call:
        return Call("edit", {"file_path": str(path), "old_string": old, "new_string": new})

    def shell(self, command: str) -> Call:
        return Call("run_shell_command", {"command": command})

    def load_mcp_tool(self, name: str) -> Call:
        return Call("tool_search", {"query": f"select:mcp__shop__{name}"})

    def call_mcp_tool(self, call: Call) -> Call:
        return Call("tool_call", call._asdict())


def _if(condition: object, *options: str) -> tuple[str, ...]:
    return options if condition else ()


CLIS = (ClaudeCode(), Codex(), Opencode(), QwenCode())

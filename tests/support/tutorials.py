"""The launch scripts in a release's V4 tutorials, which its sdist holds."""

import re
from textwrap import dedent
from typing import NamedTuple

from devkit.stacks import stack_sources

_BLOCK = re.compile(r"^( *)```[^\n]*\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


class Snippet(NamedTuple):
    page: str
    line: int
    script: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def is_text_v4(self):
        return "V4.1" not in self.page and "Vision" not in self.page

    @property
    def is_for_pro(self):
        return "Pro" in self.page

    @property
    def is_for_a2_or_a3(self):
        """Those cards need a ModelSlim checkpoint. An Ascend 950 loads the official one."""
        return "--quantization" in self.script


def snippets_of(release):
    """Yields each block of code that starts a server."""
    docs = stack_sources(release)["vllm_ascend"].parent / "docs/source/tutorials"
    for page in sorted(docs.rglob("DeepSeek-V4*.md")):
        text = page.read_text()
        for block in _BLOCK.finditer(text):
            if "vllm serve" in block[2]:
                yield Snippet(page.name, text.count("\n", 0, block.start()) + 1, dedent(block[2]))

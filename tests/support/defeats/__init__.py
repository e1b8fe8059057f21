"""Changes to upstream's source that would make a patch useless, or wrong."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from devkit.stacks import stack_sources


@dataclass(frozen=True)
class Defeat:
    """One change to one file. The symbols that the patch edits should stay where they are."""

    patch: str
    stack: str
    # Relative to site-packages.
    file: str
    old: str
    new: str
    # Words of the refusal.
    said: str
    # For a change that only a starting server notices: "twin" or "scripted", and its flags.
    server: str | None = None
    flags: tuple[str, ...] = ()
    written_with: tuple[str, ...] = ()
    # New files, each a copy of another.
    copies: dict[str, str] = field(default_factory=dict)

    def __str__(self):
        return self.patch

    def write(self, folder):
        """Makes a changed copy of one package in `folder`, and returns each package's root."""
        package, *inner = Path(self.file).parts
        roots = {name: root for name, root in stack_sources(self.stack).items() if root.exists()}
        path = Path(
            shutil.copytree(roots[package], folder / package, copy_function=os.symlink), *inner
        )
        text = path.read_text()
        assert self.old in text, f"{self.file} has no {self.old!r}"
        path.unlink()
        path.write_text(text.replace(self.old, self.new))
        # vllm-ascend's ops are declared beside the package, where the twin reads them.
        (folder / "csrc").symlink_to(roots[package].parent / "csrc")
        for new, original in self.copies.items():
            shutil.copy(folder / original, folder / new)
        return roots | {package: folder / package}

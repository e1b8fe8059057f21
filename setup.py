"""Adds what pyproject.toml cannot say: the .pth file, and folders that ship under another name."""

from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self):
        super().run()
        # An editable wheel takes nothing from build_lib.
        install_lib = self.get_finalized_command("install").install_lib
        root = Path(install_lib if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        self.copy_file("dsv4_patch.pth", str(root / "dsv4_patch.pth"))


own = find_packages(include=["dsv4_patch*"], exclude=["dsv4_patch.patches*"])
patches = [f"dsv4_patch.{name}" for name in find_packages(include=["patches*"])]
setup(
    packages=own + patches,
    package_dir={"dsv4_patch": "dsv4_patch", "dsv4_patch.patches": "patches"},
    package_data={"dsv4_patch": ["py.typed"], "dsv4_patch.patches": ["lock.json"]},
    cmdclass={"build_py": BuildWithHook},
)

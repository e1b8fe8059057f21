"""Adds what pyproject.toml cannot say: the .pth file, and folders that ship under another name."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithHook(build_py):
    def run(self):
        # pip builds inside the clone, where an earlier build may have left modules since removed.
        shutil.rmtree(Path(self.build_lib, "dsv4_patch"), ignore_errors=True)
        super().run()
        # An editable wheel takes nothing from build_lib.
        install_lib = self.get_finalized_command("install").install_lib
        root = Path(install_lib if self.editable_mode else self.build_lib)
        root.mkdir(parents=True, exist_ok=True)
        self.copy_file("dsv4_patch.pth", str(root / "dsv4_patch.pth"))


renamed = {"dsv4_patch.patches": "patches", "dsv4_patch.kernels": "kernels_ascendc"}
packages = find_packages(include=["dsv4_patch*"], exclude=[f"{name}*" for name in renamed])
for name, folder in renamed.items():
    packages += [name, *(f"{name}.{each}" for each in find_packages(folder))]
setup(
    license="Apache-2.0",
    packages=packages,
    package_dir={"dsv4_patch": "dsv4_patch", **renamed},
    package_data={
        "dsv4_patch": ["py.typed"],
        "dsv4_patch.tools.profile": ["rules.json"],
        "dsv4_patch.patches": ["lock.json"],
    },
    cmdclass={"build_py": BuildWithHook},
)

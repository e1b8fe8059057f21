import os
import platform
from pathlib import Path

import pytest

from devkit.twin import fused_kernels
from support.launching import execute


@pytest.fixture(scope="session")
def cann(tmp_path_factory):
    """The variables of a machine with CANN. The twin stands in for its compiler."""
    home = tmp_path_factory.mktemp("cann")
    record = home / f"{platform.machine()}-linux" / "ascend_toolkit_install.info"
    record.parent.mkdir()
    record.write_text("package_name=Ascend-cann-toolkit\nversion=8.5.1\n")
    for program in ("bisheng", "bishengir-compile"):
        (home / program).touch(0o755)
    path = os.pathsep.join((str(home), os.environ["PATH"]))
    return fused_kernels() | {"ASCEND_HOME_PATH": str(home), "PATH": path}


@pytest.fixture(scope="session")
def op_package(image, cann, tmp_path_factory):
    """A folder into which pip has installed an A2 package."""
    folder = tmp_path_factory.mktemp("ops")
    build = "import torch; from dsv4_patch.kernels.build import main; main()"
    wheel = execute(image, image.python, "-c", build, "A2", folder, **cann).stdout.split()[-1]
    execute(image, image.python, "-m", "pip", "install", "--target", folder / "site", wheel)
    return folder / "site"


@pytest.fixture(scope="session")
def in_stack(image):
    def report(script, *arguments, **variables):
        path = Path(__file__).with_name("in_stack") / script
        lines = execute(image, image.python, path, *arguments, **variables).stdout.splitlines()
        return dict(line.split(" -> ") for line in lines if " -> " in line)

    return report

"""Each way to install, in an image of its own."""

import json
import shutil
import sys

import pytest

from devkit.cache import run
from devkit.image import Image, copy_checkout
from devkit.stacks import RC3
from support.launching import PATCHED, execute, run_python

pytestmark = pytest.mark.slow

# The oldest that has wheels for the image's Python. Installing must not upgrade it.
OLD_WRAPT = "wrapt==1.14.1"
USES_A_PATCH = """
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    print("deepseek_v4" in EngineArgs.add_cli_args(FlexibleArgumentParser()).format_usage())
"""


def built(kind):
    def build(checkout):
        run(sys.executable, "-m", "build", kind, "--outdir", checkout.parent / "dist", checkout)
        return list((checkout.parent / "dist").iterdir())

    return build


def commit(checkout):
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (("init",), ("add", "."), ("commit", "--no-gpg-sign", "-m", "test")):
        run(*git, *command)


def git_url(checkout):
    commit(checkout)
    return [f"git+{checkout.as_uri()}"]


def offline_clone(checkout):
    """The image's own setuptools and setuptools-scm build it, over an earlier build's files."""
    commit(checkout)
    stale = checkout / "build/lib/dsv4_patch/patches/removed_since.py"
    stale.parent.mkdir(parents=True)
    shutil.copy(checkout / "patches/launch_check.py", stale)
    return ["--no-index", "--no-deps", "--no-build-isolation", checkout]


WAYS = {
    "wheel": built("--wheel"),
    "sdist": built("--sdist"),
    "git": git_url,
    "offline clone": offline_clone,
    "editable": lambda checkout: ["-e", checkout],
}


@pytest.mark.parametrize("way", WAYS)
def test_it_installs_runs_and_leaves_no_trace(tmp_path, way):
    image = Image.create(RC3, tmp_path / "image")
    pip = (image.python, "-m", "pip")

    def packages():
        listed = json.loads(execute(image, *pip, "list", "--format=json").stdout)
        return {(each["name"], each["version"]) for each in listed}

    def files():
        found = (*image.folder.glob("bin/*"), *image.folder.glob("lib/*/site-packages/*"))
        return {path.name for path in found} - {"__pycache__"}

    run(*pip, "install", OLD_WRAPT, "tree-sitter", "tree-sitter-bash")
    capture = tmp_path / "op_statistic.csv"
    capture.write_text("OP Type,Count,Total Time(us)\nDispatchFFNCombine,1,1")
    packages_before, files_before = packages(), files()
    checkout = copy_checkout(tmp_path / "checkout")

    run(*pip, "install", *WAYS[way](checkout))
    if way != "editable":
        shutil.rmtree(checkout)

    ((name, version),) = packages() ^ packages_before
    assert name == "dsv4-patch"
    assert execute(image, image.command, "--version").stdout == f"dsv4-patch {version}\n"
    assert "License: Apache-2.0" in execute(image, *pip, "show", "dsv4-patch").stdout
    assert "fused MC2" in execute(image, image.command, "profile", capture).stdout
    assert "pending" in execute(image, image.command, "status", **PATCHED).stdout
    assert run_python(image, USES_A_PATCH, **PATCHED).stdout.splitlines()[-1] == "True"
    assert all("dsv4" in name for name in files() - files_before)

    run(*pip, "uninstall", "--yes", "dsv4-patch")

    assert files() == files_before
    assert execute(image, image.python, "-c", "pass", **PATCHED).stderr == ""

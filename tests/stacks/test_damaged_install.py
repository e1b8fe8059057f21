"""An overlay that cannot do its job stops the server, and never lets it start unpatched."""

import pytest

from devkit.cache import run
from devkit.image import Image, copy_checkout
from devkit.server import OVERLAY_ON, V4_FLAGS
from devkit.stacks import RC3
from support.launching import PATCHED, SMALL, execute, refusal

IMPORT_TWICE = """
for _ in range(2):
    try:
        import vllm.engine.arg_utils
    except SystemExit as refusal:
        print(refusal)
"""


@pytest.fixture(scope="module")
def without_wrapt(tmp_path_factory):
    image = Image.create(RC3, tmp_path_factory.mktemp("bare"))
    checkout = copy_checkout(image.folder / "checkout")
    run(image.python, "-m", "pip", "install", "--no-deps", checkout)
    return image


@pytest.fixture
def damage(without_wrapt):
    """Rewrites an installed file for one test."""
    (package,) = without_wrapt.folder.glob("lib/*/site-packages/dsv4_patch")
    saved = {}

    def rewrite(name, text):
        saved[package / name] = (package / name).read_bytes()
        (package / name).write_text(text)

    yield rewrite
    for path, original in saved.items():
        path.write_bytes(original)


def test_without_wrapt_status_exits_1(without_wrapt):
    shown = execute(without_wrapt, without_wrapt.command, "status", status=1, **PATCHED).stdout
    assert "run pip install wrapt" in shown


@pytest.mark.slow
def test_without_wrapt_a_v4_server_stops(without_wrapt, v4):
    line = refusal(without_wrapt, v4, (*SMALL, *V4_FLAGS), PATCHED)
    assert line.count("run pip install wrapt") == 1
    assert "window-rope" in line.partition("VLLM_ASCEND_DSV4_SKIP=")[2]


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("boot.py", "the import hook cannot be loaded"),
        ("overlay/site.py", "the overlay cannot be loaded"),
        ("patches/lock.json", "the overlay cannot be loaded"),
        ("patches/launch_check.py", "launch-check is drifted"),
    ],
)
def test_with_a_vital_file_damaged_each_import_of_vllm_stops(without_wrapt, damage, name, said):
    damage(name, "import a_missing_package")
    done = execute(without_wrapt, without_wrapt.python, "-c", IMPORT_TWICE, **OVERLAY_ON)
    assert done.stdout.count(f"dsv4-patch: {said}") == 2
    execute(without_wrapt, without_wrapt.command, "status", status=1, **OVERLAY_ON)
    assert not execute(without_wrapt, without_wrapt.python, "-c", "pass", **OVERLAY_ON).stderr

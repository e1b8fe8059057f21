"""`doctor` on installs that are broken in one way each."""

import shutil

import pytest

from devkit.stacks import RC3, stack_sources
from support.launching import PATCHED, execute

KERNELS = "_cann_ops_custom/vendors/custom_transformer/op_impl/ai_core/tbe/kernel/ascend910b"


@pytest.fixture
def package(tmp_path):
    """A copy of vllm_ascend that hides the stack's, with empty files for the compiled parts."""
    stock = stack_sources(RC3)["vllm_ascend"]
    copy = shutil.copytree(stock, tmp_path / "vllm_ascend", ignore=shutil.ignore_patterns("*.pyc"))
    (copy / "vllm_ascend_C.cpython-311-x86_64-linux-gnu.so").touch()
    for op in ("compressor", "hc_post"):
        (copy / KERNELS / op).mkdir(parents=True)
    return copy


@pytest.fixture
def doctor(image, package):
    def doctor(status, *options, **variables):
        variables = PATCHED | {"PYTHONPATH": str(package.parent)} | variables
        command = (image.command, "doctor", "--only", "install", *options)
        return execute(image, *command, status=status, **variables).stdout

    return doctor


def test_a_whole_install_passes_on_its_own_card_only(doctor):
    assert "0 errors, 0 warnings" in doctor(0)
    assert "built for A2 (ascend910b), and not for A3" in doctor(1, SOC_VERSION="ascend910_9391")
    assert "Ascend 950" in doctor(1, "--soc", "A5")
    assert "the overlay is off" in doctor(0, VLLM_ASCEND_APPLY_DSV4_PATCH="0")


def test_the_broken_wheel(doctor, package):
    shutil.rmtree(package / "models/layer")
    assert "this is the PyPI wheel" in doctor(1)


def test_a_drifted_patch_and_skipping_it(doctor, package):
    path = package / "core/kv_state_scheduler.py"
    path.write_text(path.read_text().replace("token_budget", "budget"))
    assert "context-limit-hang is drifted" in doctor(1)
    doctor(0, VLLM_ASCEND_DSV4_SKIP="spec-decode,kv-cache")


def test_a_vllm_of_another_release(doctor, tmp_path):
    (tmp_path / "vllm-0.15.0.dist-info").mkdir()
    (tmp_path / "vllm-0.15.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.15.0")
    assert "is for vllm 0.13.0, and this is 0.15.0" in doctor(1)


def test_a_python_that_reads_no_hook(image, package):
    folders = (
        package.parent,
        *image.folder.glob("lib/*/site-packages"),
        stack_sources(RC3)["vllm"].parent,
    )
    folders += tuple(image.stack.glob("lib/python3.11/site-packages"))
    command = (image.python, "-S", image.command, "doctor", "--only", "install")
    report = execute(image, *command, status=1, **PATCHED, PYTHONPATH=":".join(map(str, folders)))
    assert "the import hook is not active" in report.stdout

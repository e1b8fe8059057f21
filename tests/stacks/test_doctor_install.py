"""`doctor` on installs that are broken in one way each."""

import json
import shutil
import subprocess

import pytest

from devkit.stacks import RC3, stack_sources
from support.launching import PATCHED, SMALL, execute, refusal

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


@pytest.mark.slow
def test_a_renamed_model_module_stops_a_v4_server(image, v4, package, doctor):
    (package / "models/deepseek_v4.py").rename(package / "models/dsv4.py")
    registry = package / "models/__init__.py"
    registry.write_text(registry.read_text().replace("models.deepseek_v4:", "models.dsv4:"))
    variables = {"PYTHONPATH": str(package.parent)}
    said = "has no DeepSeek-V4 model in vllm_ascend.models.deepseek_v4"
    assert said in doctor(1)
    assert said in refusal(image, v4, SMALL, PATCHED | variables)
    report = execute(image, image.command, "status", "--json", status=1, **PATCHED | variables)
    states = {patch["name"]: patch["state"] for patch in json.loads(report.stdout)["patches"]}
    assert states["swiglu-limit"] == "drifted"


def test_status_has_the_commit_the_edited_files_and_the_source_that_differs(image, package):
    git = ("git", "-C", package.parent, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init", "-q"), ("add", "."), ("commit", "-qm", "stock")):
        subprocess.run([*git, *command], check=True)
    path = package / "core/kv_state_scheduler.py"
    path.write_text(path.read_text().replace("token_budget", "vendors_budget"))
    variables = PATCHED | {"PYTHONPATH": str(package.parent)}
    report = json.loads(
        execute(image, image.command, "status", "--json", status=1, **variables).stdout
    )
    source = report["build"]["sources"]["vllm_ascend"]
    assert source["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:-1]
    assert source["edited"] == ["vllm_ascend/core/kv_state_scheduler.py"]
    found = {patch["name"]: patch["found"] for patch in report["patches"]}
    assert "vendors_budget" in "".join(found["context-limit-hang"]["source"].values())
    assert found["window-rope"] is None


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

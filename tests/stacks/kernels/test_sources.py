"""The kernels alone: their numbers, their compile steps and their packages."""

import subprocess
import sys

import pytest

from devkit.cache import REPO
from devkit.image import copy_checkout
from devkit.twin import fused_kernels
from support.launching import run_python

pytestmark = pytest.mark.slow

KERNELS = (
    *("q_norm_rope", "kv_norm_rope_scatter", "output_unrope", "indexer_query", "indexer_keys"),
    *("clamped_swiglu", "hc_head", "hc_pre_norm"),
)
ALL_AGREE = dict.fromkeys(KERNELS, "agrees")


def build_ops(repo, *arguments):
    command = (sys.executable, repo / "scripts/build-ops", *arguments)
    return subprocess.run(command, capture_output=True, text=True)


def test_each_matches_its_reference_in_the_interpreter(in_stack):
    variables = fused_kernels() | {"TRITON_INTERPRET": "1"}
    found = in_stack("against_references.py", "1", "7", "49", **variables)
    assert found == ALL_AGREE | {"compiled": "0"}


def test_each_matches_as_lowered_ir_and_is_compiled_once_for_all_counts(in_stack, tmp_path):
    """Each kernel has two variants, except SwiGLU, which is the same for every model."""
    variables = fused_kernels() | {"TRITON_CACHE_DIR": str(tmp_path)}
    found = in_stack("against_references.py", "1", "37", "1040", **variables)
    assert found == ALL_AGREE | {"compiled": "15"}


def test_with_an_installed_package_nothing_is_compiled(in_stack, cann, op_package, tmp_path):
    variables = cann | {"PYTHONPATH": str(op_package), "TRITON_CACHE_DIR": str(tmp_path)}
    found = in_stack("against_references.py", "1", "3", "16", **variables)
    assert found == ALL_AGREE | {"compiled": "0"}


def test_their_fakes_give_the_shapes_and_types_that_they_do(image):
    source = """
        import torch
        from dsv4_patch.kernels.catalogue import KERNELS
        from dsv4_patch.kernels.setting import FLASH, Examples
        from torch._subclasses import FakeTensorMode
        from torch.utils._pytree import tree_map_only

        def described(results):
            return tree_map_only(torch.Tensor, lambda each: (each.shape, each.dtype), results)

        for name, kernel in KERNELS.items():
            arguments = kernel.reference.example(Examples(FLASH, 3, "cpu"))
            with FakeTensorMode() as mode:
                fake = kernel.op(*tree_map_only(torch.Tensor, mode.from_tensor, arguments))
            print(described(fake) == described(kernel.reference.run(*arguments)))
    """
    assert run_python(image, source, **fused_kernels()).stdout.split() == ["True"] * len(KERNELS)


def test_the_check_passes_for_both_socs():
    done = build_ops(REPO, "--check")
    assert done.returncode == 0, done.stdout + done.stderr
    checked = {
        (soc, name.partition("-")[0])
        for _, soc, name, *_ in map(str.split, done.stdout.splitlines())
    }
    assert checked == {(soc, name) for soc in ("A2", "A3") for name in KERNELS}


def test_an_oversized_tile_fails_it_and_so_does_one_that_only_just_fits(tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    for kernel, tile in (
        ("clamped_swiglu", "ROWS_PER_TILE = 32"),
        ("q_norm_rope", "HEADS_PER_TILE = 64"),
    ):
        with (repo / "kernels_ascendc" / kernel / "kernel.py").open("a") as source:
            print(tile, file=source)
    done = build_ops(repo, "--check")
    failures = [line for line in done.stdout.splitlines() if line.startswith("FAILED")]
    assert done.returncode == 1
    assert any("q_norm_rope" in line and "ub overflow" in line for line in failures)
    assert any("clamped_swiglu" in line and line.endswith("% spare") for line in failures)
    assert all("q_norm_rope" in line or "clamped_swiglu" in line for line in failures)


def test_without_cann_it_says_so_and_writes_nothing(tmp_path):
    done = build_ops(REPO, "--soc", "A3", "--output", tmp_path / "dist")
    assert done.returncode == 1
    assert "lacks a CANN toolkit in ASCEND_HOME_PATH" in done.stderr
    assert not list(tmp_path.iterdir())

"""The installed hook, in real processes."""

import json

import pytest

from devkit.server import OVERLAY_ON
from devkit.stacks import RC3
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import read_lock
from support.launching import PATCHED, STOCK, execute, run_python

SWITCH = "VLLM_ASCEND_APPLY_DSV4_PATCH"


def status(image, **variables):
    report = json.loads(execute(image, image.command, "status", "--json", **variables).stdout)
    return {patch["name"]: patch["state"] for patch in report["patches"]}


@pytest.mark.parametrize("value", [None, "", "0", "false"])
def test_with_the_variable_off_no_module_of_ours_loads(image, value):
    source = "import sys, vllm.version; print([m for m in sys.modules if 'dsv4_patch' in m])"
    variables = {} if value is None else {SWITCH: value}
    assert run_python(image, source, **variables).stdout.splitlines()[-1] == "[]"


@pytest.mark.parametrize("value", ["1", "True"])
def test_with_it_on_a_python_without_vllm_loads_only_the_hook(image, value):
    source = "import sys; print(*sys.modules)"
    off, on = (set(run_python(image, source, **{SWITCH: v}).stdout.split()) for v in ("0", value))
    assert on - off == {"dsv4_patch", "dsv4_patch.boot"}


def test_a_spawned_process_is_patched_and_undo_gives_stock_back(image):
    source = """
        import multiprocessing

        def takes_max():
            from vllm.entrypoints.openai.protocol import ChatCompletionRequest
            try:
                return bool(ChatCompletionRequest(messages=[], reasoning_effort="max"))
            except ValueError:
                return False

        def before_and_after_undo():
            from dsv4_patch.overlay.process import current_overlay
            before = takes_max()
            current_overlay().undo("reasoning-effort")
            return before, takes_max()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply(before_and_after_undo))
    """
    assert run_python(image, source, **PATCHED).stdout.splitlines()[-1] == "(True, False)"


def test_an_unknown_name_fails_every_import_of_vllm_and_status(image):
    source = """
        for _ in range(2):
            try:
                import vllm
            except SystemExit as refusal:
                print(refusal)
    """
    typo = {**OVERLAY_ON, "VLLM_ASCEND_DSV4_SKIP": "tool_parser"}
    assert run_python(image, source, **typo).stdout.count("Did you mean tool-parser?") == 2
    assert "tool-parser?" in execute(image, image.command, "status", status=2, **typo).stderr


@pytest.mark.parametrize(
    ("variables", "state"), [({}, "off"), (PATCHED, "pending"), (STOCK, "off")]
)
def test_status_gives_every_patchs_state(image, variables, state):
    lock = read_lock(lock_path())
    fitting = {name for name, fits in lock.items() for fit in fits if RC3 in fit.releases}
    by_default = {patch.name for patch in discover() if not patch.opt_in_group}
    expected = dict.fromkeys(fitting & by_default, state)
    assert {"launch-check", "tool-parser", "pool-sizes", "window-rope"} <= set(expected)
    assert status(image, **variables).items() >= expected.items()


@pytest.mark.parametrize("variables", [{}, PATCHED], ids=["off", "on"])
def test_status_imports_neither_torch_nor_vllm(image, variables):
    source = """
        import sys
        from dsv4_patch.tools.cli import main
        main(["status"])
        print({"torch", "vllm", "vllm_ascend"} & set(sys.modules))
    """
    shown = run_python(image, source, **variables).stdout
    assert "the source matches 0.13.0rc3" in shown
    assert shown.splitlines()[-1] == "set()"

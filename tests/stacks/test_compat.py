"""scripts/compat, on published releases and on trees."""

import shutil
import subprocess
import sys

import pytest

from devkit.cache import REPO
from devkit.compat import probes
from devkit.compat.accept import accepted, checked_releases
from devkit.compat.release import Release
from devkit.compat.table import SUPPORT_PAGE, support_page
from devkit.image import copy_checkout
from dsv4_patch.launch.probes import Probe
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import read_lock

CHAT = "vllm/entrypoints/openai/serving_chat.py"
MODEL = "vllm_ascend/models/deepseek_v4.py"


def compat(*arguments, status, repo=REPO):
    command = [sys.executable, repo / "scripts/compat", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def tree(tmp_path):
    for package, folder in Release.named("0.13.0rc3").upstream.roots.items():
        shutil.copytree(folder, tmp_path / "tree" / package)
    return tmp_path / "tree"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.slow
def test_every_listed_release_is_compatible_and_the_lock_is_what_accept_would_write():
    patches, lock = discover(), read_lock(lock_path())
    for name, model in checked_releases().items():
        # vllm 0.15.0 has no sdist, and its wheel is half a gigabyte.
        if name == "0.15.0rc1":
            continue
        release = Release.named(name)
        assert (release.model, accepted(lock, patches, release, name, ())) == (model, lock), name
        assert probes.found_in(release) == probes.recorded()[name], name


def test_the_support_page_is_what_accept_would_write():
    assert SUPPORT_PAGE.read_text() == support_page(discover(), read_lock(lock_path()))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["0.23.0.post1"], "0.23.0.post1 with vllm 0.23.0: the V4 model is vllm_ascend.models"),
        (["0.13.0"], "it has no V4 model"),
        (["--vllm", "0.20.2+empty"], "the V4 model is vllm.model_executor.models.deepseek_v4"),
        (["--vllm", "0.36.0"], "the V4 model is vllm.models.deepseek_v4"),
    ],
    ids=str,
)
def test_a_published_release(arguments, said):
    shown = compat(*arguments, status=0)
    assert said in shown
    assert all(patch.name in shown for patch in discover())


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["0.13.99"], "vllm-ascend has no release 0.13.99"),
        (["--vllm", "0.13.99"], "vllm has no release 0.13.99"),
        (["newest"], "newest is neither a version nor a folder"),
        ([str(REPO / "docs")], "holds no vllm package"),
    ],
    ids=["vllm-ascend", "vllm", "a word", "a folder"],
)
def test_no_such_release(arguments, said):
    assert said in compat(*arguments, status=2)


def test_comments_in_a_tree_are_no_drift(tree):
    edit(tree / CHAT, "first_iteration = True", "first_iteration = True  # so far")
    assert "Compatible" in compat(tree, status=0)


def test_a_changed_target_is_named_with_its_diff(tree):
    edit(tree / CHAT, "first_iteration = True", "first_iteration = 1")
    shown = compat(tree, status=1)
    assert (
        "chat_completion_stream_generator in vllm-ascend 0.13.0rc3 with vllm 0.13.0\n+++" in shown
    )
    assert "\n-    first_iteration = True\n+    first_iteration = 1\n" in shown
    assert "Drifted: chat-completions\n" in shown


def test_every_probe_is_found_in_some_release():
    assert set().union(*probes.recorded().values()) == {probe.name for probe in Probe}


def test_a_reworded_error_that_a_launch_rule_looks_for_is_drift(tree, tmp_path):
    edit(tree / "vllm_ascend/utils.py", "Flash Comm v1", "FlashComm 1")
    shown = compat(tree, status=1)
    assert "CHECKS_FLASHCOMM: 0.13.0rc3 has 'Flash Comm v1' in vllm_ascend.platform" in shown
    assert "Drifted: launch rules\n" in shown
    repo = copy_checkout(tmp_path / "repo")
    assert "Compatible" in compat(tree, "--accept", "--name", "reworded", status=0, repo=repo)


def test_a_lost_parameter_and_a_file_that_does_not_parse_are_drift(tree):
    edit(tree / "vllm/entrypoints/llm.py", "chat_template_kwargs", "template_options")
    (tree / MODEL).write_text("def (")
    shown = compat(tree, status=1)
    assert "preprocess_chat does not take chat_template_kwargs" in shown
    assert "deepseek_v4.py cannot be parsed" in shown


def test_accepting_needs_evidence_for_the_model_and_none_for_the_front_end(tree, tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    edit(tree / CHAT, "first_iteration = True", "first_iteration = 1")
    edit(tree / MODEL, "super().__init__()", "super().__init__(); self.edited = 1")
    assert "needs a --name" in compat(tree, "--accept", status=2, repo=repo)
    accept = (tree, "--accept", "--name", "edited")
    unverified = compat(*accept, status=0, repo=repo).partition("stay off there: ")[2]
    assert "swiglu-limit" in unverified
    assert "chat-completions" not in unverified
    compat(*accept, "--verified", "swiglu-limit", status=0, repo=repo)
    assert "swiglu-limit" not in compat(tree, status=0, repo=repo).partition("stay off there: ")[2]


def test_a_release_that_lacks_a_target_cannot_be_accepted(tree, tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    edit(tree / CHAT, "def create_chat_completion", "def create_chat")
    shown = compat(tree, "--accept", "--name", "edited", status=2, repo=repo)
    assert "chat-completions must be changed to fit" in shown
    assert (repo / "patches/lock.json").read_bytes() == lock_path().read_bytes()

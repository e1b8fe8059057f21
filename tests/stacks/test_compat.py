"""scripts/compat, on published releases and on trees."""

import json
import re
import shutil
import subprocess
import sys
from datetime import date

import pytest

from devkit.cache import REPO
from devkit.compat import traits
from devkit.compat.accept import accepted, checked_releases
from devkit.compat.release import Release
from devkit.compat.table import SUPPORT_PAGE, support_page
from devkit.image import copy_checkout
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.discovery import discover, lock_path
from dsv4_patch.overlay.lock import read_lock
from dsv4_patch.overlay.matching import left_out

CHAT = "vllm/entrypoints/openai/serving_chat.py"
MODEL = "vllm_ascend/models/deepseek_v4.py"
SCHEDULER = "vllm_ascend/core/kv_state_scheduler.py"


def compat(*arguments, status, repo=REPO):
    command = [sys.executable, repo / "scripts/compat", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def verdicts(*arguments, status, repo=REPO):
    """Whether a V4 server starts, and each patch's verdict."""
    command = [sys.executable, repo / "scripts/compat", *arguments, "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    report = json.loads(done.stdout)
    return report["starts"], {patch["name"]: patch["verdict"] for patch in report["patches"]}


def copy_of(name, folder):
    """A checkout of vllm-ascend. Its Dockerfile names its vllm."""
    return shutil.copytree(Release.named(name).upstream.roots["vllm_ascend"].parent, folder / name)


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
        assert (release.model, accepted(lock, patches, release, name)) == (model, lock), name
        assert traits.found_in(release) == traits.recorded()[name], name


def test_no_patch_is_unverified_on_a_listed_release_and_each_record_names_a_test():
    lock = read_lock(lock_path())
    for patch in discover():
        pins = {str(place) for seam in patch.pinned for place in seam.places}
        for fit in lock[patch.name]:
            assert fit.fingerprints.keys() <= pins, f"accept {fit} again for {patch.name}"
            assert fit.verified or patch.evidence != "fingerprint", f"{patch.name} on {fit}"
            for record in fit.verified:
                file, *_, test = record.test.partition("[")[0].split("::")
                assert f"def {test}(" in (REPO / file).read_text(), record
                assert record.release in fit.releases


def test_the_prefix_cache_is_on_every_release_from_0_23_0_and_on_the_named_trees():
    has_it = {name for fit in read_lock(lock_path())["partial-blocks"] for name in fit.releases}
    ascend = [name for name in checked_releases() if not name.startswith("vllm-")]
    assert has_it >= {*ascend[ascend.index("0.23.0") :], "DeepSeekV4-flash-0731"}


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
    edit(tree / SCHEDULER, "token_budget > 0", "token_budget > 1")
    shown = compat(tree, status=1)
    assert "KVStateScheduler.schedule in vllm-ascend 0.13.0rc3 with vllm 0.13.0\n+++" in shown
    assert re.search(r"\n-  .*token_budget > 0.*\n\+  .*token_budget > 1", shown)
    assert re.search("A V4 server stops on: .*context-limit-hang.*\nDrifted: ", shown)


def test_a_patch_that_waits_for_its_probe_says_so_and_stops_nothing(tree):
    edit(tree / CHAT, "first_iteration = True", "first_iteration = 1")
    starts, found = verdicts(tree, status=0)
    assert (starts, found["chat-completions"], found["window-rope"]) == (True, "probe", "fits")


def test_a_release_without_a_v4_model_is_compatible_but_starts_no_v4_server():
    starts, found = verdicts("0.13.0", status=0)
    assert (starts, found["window-rope"]) == (False, "unsupported")


def test_drift_in_a_patch_for_speed_stops_no_server(tmp_path):
    tree = copy_of("0.35.0rc1", tmp_path)
    edit(tree / "vllm_ascend/models/deepseek_v4/model.py", "hidden_states.clone()", "hidden_states")
    starts, found = verdicts(tree, status=1)
    assert (starts, found["residual-clones"]) == (True, "drifted")


def test_a_renamed_model_folder_is_no_evidence_that_a_patch_is_not_needed(tmp_path):
    tree = copy_of("0.35.0rc1", tmp_path)
    _, before = verdicts(tree, status=0)
    (tree / "vllm_ascend/models/deepseek_v4").rename(tree / "vllm_ascend/models/dsv4")
    starts, found = verdicts(tree, status=1)
    assert (starts, found["routed-expert-limit"]) == (False, "drifted")
    left_out = ("not-needed", "unsupported")
    assert [n for n in found if found[n] in left_out and before[n] not in left_out] == []


@pytest.mark.parametrize(
    ("patch", "release", "file", "fix", "fault"),
    [
        (
            "shared-expert-limit",
            "0.23.0",
            MODEL,
            "SiluAndMulWithClamp(swiglu_limit)",
            "SiluAndMul()",
        ),
        (
            "dspark-context-limit",
            "0.30.0rc2",
            "vllm_ascend/worker/model_runner_v1.py",
            "if not input_fits_in_drafter:",
            "if False:",
        ),
        (
            "draft-lengths",
            "0.30.0rc2",
            "vllm_ascend/spec_decode/llm_base_proposer.py",
            ".sub_(num_rejected_tokens_gpu[:batch_size])",
            "",
        ),
    ],
    ids=["shared expert", "DSpark", "MTP"],
)
def test_a_build_with_everything_of_a_release_except_the_fix_needs_the_patch(
    tmp_path, patch, release, file, fix, fault
):
    (patch,) = (each for each in discover() if each.name == patch)
    tree = copy_of(release, tmp_path)
    assert left_out(patch, Release.choose(str(tree), None).upstream)
    edit(tree / file, fix, fault)
    assert not left_out(patch, Release.choose(str(tree), None).upstream)


def test_a_commit_in_a_clone_is_checked_and_can_be_named(tmp_path):
    clone, repo = copy_of("0.23.0", tmp_path), copy_checkout(tmp_path / "repo")
    git = ("git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init", "-qb", "stable"), ("add", "."), ("commit", "-qm", "0.23.0")):
        subprocess.run([*git, *command], check=True)
    shutil.rmtree(clone / "vllm_ascend")
    assert "no-such-branch" in compat("--clone", clone, "no-such-branch", status=2)
    accept = ("--clone", clone, "stable", "--accept", "--name", "vendor-image")
    assert verdicts(*accept, status=0, repo=repo)[0]
    assert re.search(r"\| vendor-image \| \w{10} \| 0.23.0", (repo / "docs/support.md").read_text())


def test_every_trait_is_found_in_some_release():
    assert set().union(*traits.recorded().values()) == {trait.name for trait in Trait}


def test_a_reworded_error_that_a_launch_rule_looks_for_is_drift(tree, tmp_path):
    edit(tree / "vllm_ascend/utils.py", "Flash Comm v1", "FlashComm 1")
    shown = compat(tree, status=1)
    assert "CHECKS_FLASHCOMM: 0.13.0rc3 has 'Flash Comm v1' in vllm_ascend.platform" in shown
    assert "Drifted: launch rules\n" in shown
    repo = copy_checkout(tmp_path / "repo")
    assert "Compatible" in compat(tree, "--accept", "--name", "reworded", status=0, repo=repo)


def test_a_lost_parameter_and_a_file_that_does_not_parse_are_drift(tree):
    edit(tree / "vllm_ascend/ops/rope_dsv4.py", "rope_groups", "groups")
    (tree / MODEL).write_text("def (")
    shown = compat(tree, status=1)
    assert "ComplexExpRotaryEmbedding.__init__ does not take rope_groups" in shown
    assert "deepseek_v4.py cannot be parsed" in shown


@pytest.mark.slow
def test_accepting_new_code_leaves_it_unverified_and_only_a_test_writes_a_record(tree, tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    edit(tree / MODEL, "super().__init__()", "super().__init__(); self.edited = 1")
    assert "needs a --name" in compat(tree, "--accept", status=2, repo=repo)
    starts, found = verdicts(tree, "--accept", "--name", "edited", status=0, repo=repo)
    assert (starts, found["swiglu-limit"], found["both-pools"]) == (False, "unverified", "fits")

    def records_after_a_test_that(body):
        test = repo / "tests/unit/test_new.py"
        test.write_text(
            f"import pytest\n@pytest.mark.verifies('both-pools')\ndef test_it(): {body}"
        )
        subprocess.run([sys.executable, repo / "scripts/test", "--record", test], cwd=repo)
        (fit,) = read_lock(repo / "patches/lock.json")["both-pools"]
        return [(each.release, each.test, each.date) for each in fit.verified]

    assert records_after_a_test_that("assert False") == []
    ((release, test, day),) = records_after_a_test_that("pass")
    assert (release, test) == ("0.13.0rc3", "tests/unit/test_new.py::test_it")
    assert abs((date.today() - date.fromisoformat(day)).days) <= 1


def test_a_release_that_lacks_a_target_cannot_be_accepted(tree, tmp_path):
    repo = copy_checkout(tmp_path / "repo")
    edit(tree / CHAT, "def create_chat_completion", "def create_chat")
    shown = compat(tree, "--accept", "--name", "edited", status=2, repo=repo)
    assert "chat-completions must be changed to fit" in shown
    assert (repo / "patches/lock.json").read_bytes() == lock_path().read_bytes()

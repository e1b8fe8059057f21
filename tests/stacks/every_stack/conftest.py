"""The tests here run on each stack in turn, whose servers stop when its turn ends."""

import pytest

from devkit.stacks import RC3, STACKS
from support.doctor import EXPORTS, findings
from support.servers import Servers
from support.twin import twin_starter

_STACKS = [pytest.param(name, marks=() if name == RC3 else pytest.mark.slow) for name in STACKS]


def pytest_generate_tests(metafunc):
    release = metafunc.config.getoption("--release")
    metafunc.parametrize("stack", [release] if release else _STACKS, indirect=True, scope="package")


@pytest.fixture(scope="package")
def stack(request, rc3, tmp_path_factory):
    if request.param == RC3:
        yield rc3
        return
    rc3.stop_servers()
    with Servers(request.param, tmp_path_factory.mktemp("stack")) as servers:
        yield servers


@pytest.fixture(scope="package")
def twin(stack, checkpoint):
    """Starts a server on this stack's twin. on_twin/ has more tests for 0.13.0rc3."""
    return twin_starter(stack.image, checkpoint, "--official-keys-only", "--short-yarn")


@pytest.fixture
def soak(stack):
    return stack.soak


@pytest.fixture
def doctor(stack, tmp_path):
    def doctor(variables, flags, model="/models/DeepSeek-V4", folder=None, **options):
        own = "USE_MULTI_BLOCK_POOL=1" if stack.is_rc3 else ""
        script = tmp_path / "run.sh"
        script.write_text(f"{EXPORTS}{own} {variables} vllm serve {model} {flags}")
        return findings(stack.name, script, folder, **options)

    return doctor

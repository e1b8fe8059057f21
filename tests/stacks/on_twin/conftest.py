import pytest

from devkit.twin import random_prompts
from support.launching import STOCK
from support.twin import BEFORE_BOUNDARIES, EAGER, TOKENS_TO_CROSS, twin_starter


@pytest.fixture(scope="session")
def twin(image, checkpoint):
    return twin_starter(image, checkpoint)


@pytest.fixture(scope="session")
def patched(twin):
    flags = (*EAGER, "--max-num-batched-tokens", "8192", "--max-num-seqs", "3")
    with twin(flags, written_with=("--official-keys-only",)) as server:
        yield server


@pytest.fixture(scope="session")
def stock(twin):
    with twin(EAGER, STOCK) as server:
        yield server


@pytest.fixture(scope="session")
def no_speculation(patched):
    patched.probe("set_chunk", 0)
    return patched.generate(random_prompts(*BEFORE_BOUNDARIES), TOKENS_TO_CROSS)

from contextlib import contextmanager
from functools import cache

import pytest

from devkit.server import FORK
from devkit.twin import FP32, random_prompts, serve_on_twin, start_oracle, write_checkpoint
from support.launching import PATCHED, STOCK
from support.twin import BEFORE_BOUNDARIES, EAGER, TOKENS_TO_CROSS


@pytest.fixture(scope="session")
def oracle(image):
    with start_oracle(image) as oracle:
        yield oracle


@pytest.fixture(scope="session")
def checkpoint(image, tmp_path_factory):
    """Takes the writer's options."""
    return cache(lambda *options: write_checkpoint(image, tmp_path_factory.mktemp("v4"), *options))


@pytest.fixture(scope="session")
def twin(image, checkpoint):
    """Starts a server in fp32, whose caches hold NaN until they are written."""

    @contextmanager
    def start(flags, variables=PATCHED, written_with=()):
        folder = checkpoint(*written_with)
        with serve_on_twin(image, folder, flags, **FORK | FP32 | variables) as server:
            server.probe("poison")
            yield server

    return start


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

"""The 0.13.0rc3 image and its servers, which all the tests share."""

from functools import cache

import pytest

from devkit.models import TINY_LLAMA, TINY_V4, write_model
from devkit.server import OVERLAY_ON
from devkit.stacks import RC3
from devkit.twin import start_oracle, write_checkpoint
from support.launching import PLAIN_TEMPLATE, SMALL, api
from support.servers import Servers


@pytest.fixture(scope="session")
def rc3(tmp_path_factory):
    with Servers(RC3, tmp_path_factory.mktemp("base")) as servers:
        yield servers


@pytest.fixture(scope="session")
def image(rc3):
    return rc3.image


@pytest.fixture(scope="session")
def v4(rc3):
    return rc3.v4


@pytest.fixture(scope="session")
def v4_with_template(tmp_path_factory):
    """Stock cannot chat without one."""
    return write_model(tmp_path_factory.mktemp("templated"), TINY_V4, PLAIN_TEMPLATE)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A model whose tokenizer has no DSML token."""
    folder = write_model(tmp_path_factory.mktemp("llama"), TINY_LLAMA, PLAIN_TEMPLATE)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace("｜DSML｜".encode(), b"<unused>"))
    (folder / "quant_model_description.json").unlink()
    return folder


@pytest.fixture(scope="session")
def oracle(image):
    with start_oracle(image) as oracle:
        yield oracle


@pytest.fixture(scope="session")
def checkpoint(image, tmp_path_factory):
    """Takes the writer's options."""
    return cache(lambda *options: write_checkpoint(image, tmp_path_factory.mktemp("v4"), *options))


@pytest.fixture
def stack(rc3):
    """every_stack/ has one for each stack."""
    return rc3


@pytest.fixture
def production(stack):
    return stack.production


@pytest.fixture
def synchronous(stack):
    return stack.synchronous


@pytest.fixture
def stock(stack):
    return stack.stock


@pytest.fixture(scope="session")
def other_model(image, llama):
    with api(image, llama, SMALL, OVERLAY_ON) as server:
        yield server

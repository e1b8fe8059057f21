"""One image and a few servers, which all the tests share."""

import pytest

from devkit.image import Image
from devkit.models import TINY_LLAMA, TINY_V4, write_model
from devkit.server import PRODUCTION_FLAGS, V4_FLAGS, mtp
from devkit.stacks import BASE_IMAGE
from support.launching import PATCHED, PLAIN_TEMPLATE, SMALL, SPAWN, STOCK, api


@pytest.fixture(scope="session")
def image(tmp_path_factory):
    image = Image.create(BASE_IMAGE, tmp_path_factory.mktemp("image"))
    image.install_overlay()
    return image


@pytest.fixture(scope="session")
def v4(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("v4"), TINY_V4)


@pytest.fixture(scope="session")
def v4_with_template(tmp_path_factory):
    """Stock cannot chat without one."""
    return write_model(tmp_path_factory.mktemp("templated"), TINY_V4, PLAIN_TEMPLATE)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Its tokenizer has no DSML token."""
    folder = write_model(tmp_path_factory.mktemp("llama"), TINY_LLAMA, PLAIN_TEMPLATE)
    tokenizer = folder / "tokenizer.json"
    tokenizer.write_bytes(tokenizer.read_bytes().replace("｜DSML｜".encode(), b"<unused>"))
    (folder / "quant_model_description.json").unlink()
    return folder


@pytest.fixture(scope="session")
def production(image, v4):
    """The operators' line: async scheduling, one MTP draft and a spawned engine."""
    with api(image, v4, PRODUCTION_FLAGS, PATCHED | SPAWN) as server:
        yield server


@pytest.fixture(scope="session")
def synchronous(image, tmp_path_factory):
    """It takes grammars, speaks up to four tokens a step, and has a 0731 checkpoint."""
    model = write_model(tmp_path_factory.mktemp("july"), TINY_V4)
    (model / "encoding").mkdir()
    (model / "encoding/encoding_dsv4.py").write_text("REASONING_EFFORT_PROMPTS = exit(1)")
    with api(image, model, (*SMALL, *mtp(3), *V4_FLAGS), PATCHED) as server:
        yield server


@pytest.fixture(scope="session")
def stock(image, v4_with_template):
    """The nearest that stock comes to the production line."""
    parser = ("--enable-auto-tool-choice", "--tool-call-parser", "deepseek_v32")
    flags = (*SMALL, *mtp(1), "--async-scheduling", *parser)
    with api(image, v4_with_template, flags, STOCK) as server:
        yield server


@pytest.fixture(scope="session")
def other_model(image, llama):
    with api(image, llama, SMALL, {"VLLM_ASCEND_APPLY_DSV4_PATCH": "1"}) as server:
        yield server

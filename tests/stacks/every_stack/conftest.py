"""The tests here run on each stack in turn, whose servers stop when its turn ends."""

import pytest

from devkit.stacks import BASE_IMAGE, STACKS
from support.servers import Servers

_STACKS = [
    pytest.param(name, marks=() if name == BASE_IMAGE else pytest.mark.slow) for name in STACKS
]


@pytest.fixture(scope="package", params=_STACKS)
def stack(request, base_image, tmp_path_factory):
    if request.param == BASE_IMAGE:
        yield base_image
        return
    with Servers(request.param, tmp_path_factory.mktemp("stack")) as servers:
        yield servers

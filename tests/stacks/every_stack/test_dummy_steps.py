"""What an idle data-parallel engine runs must leave its cache alone."""

import pytest

from devkit.twin import random_prompts
from support.twin import PAGED


@pytest.mark.releases(">=0.13.0rc3")
def test_a_dummy_step_writes_no_row(stack, twin):
    def changed_after_a_request():
        server.generate(random_prompts(126), 3)
        return int(server.probe("rows_that_a_dummy_step_changes")[0])

    with twin((*PAGED, "--max-model-len", "256")) as server:
        assert changed_after_a_request() == 0
        server.probe("undo", "dummy-steps")
        is_faulty = stack.is_base_image or (stack.since(23) and not stack.since(26))
        assert (changed_after_a_request() > 0) == is_faulty

"""Starting things in an image."""

from contextlib import contextmanager
from textwrap import dedent

import pytest

from devkit.server import FORK, OVERLAY_ON, RC3_V4, ServerExited, serve
from support.api import Api

PATCHED = {**OVERLAY_ON, **RC3_V4}
STOCK = {**PATCHED, "VLLM_ASCEND_DSV4_SKIP": "all"}
OPT_IN = {"paged-copies", "partial-blocks", "ring-snapshots", "fused-kernels"}
SPAWN = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
SMALL = ("--max-model-len", "8192")
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def without(*patches):
    return {**PATCHED, "VLLM_ASCEND_DSV4_SKIP": ",".join(patches)}


def states_in(line):
    """The patches in each state, from a line of the log."""
    groups = (group.split(": ") for group in line.split("; "))
    return {state.split()[-1]: set(names.split(", ")) for state, names in groups}


@contextmanager
def api(image, model, flags, variables):
    with serve(image, model, flags, **FORK | variables) as server:
        yield Api(server)


def failed_start(image, model, flags, variables):
    """The log of a server that must not come up."""
    with pytest.raises(ServerExited) as exited, api(image, model, flags, variables):
        pass
    return str(exited.value)


def refusal(*launch):
    """The one line with which the overlay stops a server."""
    log = failed_start(*launch)
    # Later releases log one for each optional package that is missing.
    assert log.count("Traceback") == log.count("was found but failed to import")
    (line,) = (each for each in log.splitlines() if "dsv4-patch: " in each)
    return line


def execute(image, *command, status=0, **variables):
    done = image.run(command, **variables)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_python(image, source, *arguments, **variables):
    """Runs the source from a file, so that spawned children can import it."""
    script = image.folder / "script.py"
    script.write_text(dedent(source))
    return execute(image, image.python, script, *arguments, **variables)

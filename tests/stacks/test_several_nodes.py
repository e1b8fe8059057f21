"""Servers of several nodes, all on loopback."""

import re
import secrets
import time
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import pytest

from devkit.server import FORK, SCRIPTED_WORKER, V4_FLAGS, background, free_port
from devkit.stacks import RC3
from devkit.tools import pip_install
from support.launching import OPT_IN, PATCHED, SMALL, api, failed_start, states_in, without
from support.servers import Servers

pytestmark = pytest.mark.slow

RAY = "ray==2.61.0"
ON_RAY = (*SMALL, "--distributed-executor-backend", "ray")
# Otherwise Ray binds to the machine's outward address.
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def ray_cluster(image):
    """Starts a Ray node that lacks the overlay's switch, and has a SKIP of its own."""
    pip_install(image.python, "--no-deps", RAY)
    # Without this file Ray asks the cloud metadata services who it runs on, even with reports off.
    (image.folder / "ray_bootstrap_config.yaml").write_text("{}")
    port, log = free_port(), image.folder / "ray.log"
    # Its sockets' paths must be short.
    with TemporaryDirectory(prefix="ray") as folder:
        command = [
            *(image.folder / "bin/ray", "start", "--head", "--block", "--disable-usage-stats"),
            *("--node-ip-address=127.0.0.1", f"--port={port}", "--include-dashboard=false"),
            *("--num-cpus=1", '--resources={"NPU": 1}', "--object-store-memory=100000000"),
            # Ray otherwise reserves 10002 to 19999 for its workers, and `port` may be among them.
            *("--min-worker-port=0", "--max-worker-port=0"),
            f"--temp-dir={folder}",
        ]
        shared = {**LOOPBACK, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        node = {**shared, "VLLM_ASCEND_DSV4_SKIP": "all", "PYTHONUNBUFFERED": "1"}
        with background(image, command, log, **node) as process:
            deadline = time.monotonic() + 120
            while "Ray runtime started" not in log.read_text():
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.25)
            yield {**shared, "RAY_ADDRESS": f"127.0.0.1:{port}"}


@pytest.fixture(scope="module", params=[RC3, "vllm-0.36.0"])
def on_ray(request, tmp_path_factory):
    """One for each of vllm's two Ray executors."""
    with (
        Servers(request.param, tmp_path_factory.mktemp("ray")) as servers,
        ray_cluster(servers.image) as variables,
    ):
        yield servers, variables


def test_a_ray_worker_reports_the_launchers_patches(on_ray):
    servers, cluster = on_ray
    with api(
        servers.image, servers.v4, (*ON_RAY, *V4_FLAGS), without("responses-api") | cluster
    ) as server:
        deadline = time.monotonic() + 30
        while not (said := re.search("Ray.*dsv4-patch in rank 0, (.*)", server.log.read_text())):
            assert time.monotonic() < deadline, server.log.read_text()
            time.sleep(0.25)
    states = states_in(said[1])
    assert {"compile-cache", "renderer"} & states["applied"]
    assert states["off"] == {"responses-api", *OPT_IN}


@pytest.mark.parametrize("on_ray", [RC3], indirect=True)
def test_as_stock_starts_it_a_ray_worker_is_unpatched_and_that_stops_the_server(on_ray):
    servers, cluster = on_ray
    # With the V4 flags, an unpatched worker would fail sooner, on the tokenizer mode.
    log = failed_start(servers.image, servers.v4, ON_RAY, without("variables") | cluster)
    assert "dsv4-patch: rank 0 runs without the overlay, and the engine with it" in log


@pytest.mark.parametrize(
    ("second_node", "said"),
    [
        (
            without("window-rope"),
            "rank 0 and rank 1 have different patches: only rank 0 has window-rope",
        ),
        ({"USE_MULTI_BLOCK_POOL": "1"}, "rank 1 runs without the overlay, and rank 0 with it"),
    ],
    ids=["a patch skipped", "the switch unset"],
)
def test_nodes_that_differ_stop_the_server_before_weights_load(image, v4, second_node, said):
    flags = (
        *(*SMALL, "--tensor-parallel-size", "2", "--nnodes", "2"),
        *("--master-addr", "127.0.0.1", "--master-port", str(free_port())),
    )
    command = [*image.vllm, "serve", v4, *flags, *SCRIPTED_WORKER, "--node-rank", "1", "--headless"]
    with background(image, command, image.folder / "second-node.log", **FORK, **second_node):
        log = failed_start(image, v4, flags, PATCHED)
    assert f"dsv4-patch: {said}. Every node needs" in log
    assert "dsv4-patch in rank" not in log

"""What the scripts that run servers on the real Mooncake have in common."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from devkit.cache import REPO
from devkit.image import Image
from devkit.loopback import on_loopback_only
from devkit.mooncake import mooncake
from devkit.server import DIRECT, background, free_port

TO_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
# Far longer than a loaded machine takes, and shorter than the default of Mooncake's timeouts.
PATIENCE = 240


def run_script(script, image, model, output, *arguments):
    """Runs a script where there is only loopback, and returns what it has found."""
    places = (image.stack, image.folder, model, mooncake(), output)
    environment = image.environment(PYTHONPATH=f"{REPO / 'scripts'}:{REPO / 'tests'}:{REPO}")
    command = on_loopback_only(sys.executable, script, *places, *arguments)
    subprocess.run(command, env=environment, check=True)
    return json.loads((output / "found.json").read_text())


class Script:
    """The other side of `run_script`."""

    def __init__(self):
        stack, image, self.model, self._mooncake, self._output = map(Path, sys.argv[1:6])
        self.release, self.image, self.arguments = stack.name, Image(stack, image), sys.argv[6:]
        self.variables = {
            "PYTHONPATH": str(self._mooncake / "python"),
            "LD_LIBRARY_PATH": str(self._mooncake / "native/lib"),
            "PYTHONHASHSEED": "0",
        }

    @contextmanager
    def master(self):
        """Starts a pool's master, and yields the variables that its members need."""
        port, settings = free_port(), self._output / "mooncake.json"
        store = {"metadata_server": "P2PHANDSHAKE", "master_server_address": f"127.0.0.1:{port}"}
        store |= {"protocol": "ascend", "global_segment_size": "1GB"}
        settings.write_text(json.dumps(store))
        command = [self._mooncake / "python/mooncake/mooncake_master", f"--rpc_port={port}"]
        with background(self.image, command, self._output / "master.log", **self.variables):
            yield {"MOONCAKE_CONFIG_PATH": str(settings)}

    def report(self, found):
        print(found)
        (self._output / "found.json").write_text(json.dumps(found))


def connector_flags(name, role, extra, **more):
    config = {"kv_connector": name, "kv_role": role, "kv_port": free_port()} | more
    config["kv_connector_extra_config"] = extra
    return "--no-disable-hybrid-kv-cache-manager", "--kv-transfer-config", json.dumps(config)


def metric(server, name):
    with DIRECT.open(f"{server.server.url}/metrics") as response:
        values = re.findall(rf"^vllm:{name}\S* (\S+)", response.read().decode(), re.MULTILINE)
    return sum(map(float, values))


def reset_prefix_cache(server):
    DIRECT.open(f"{server.server.url}/reset_prefix_cache", data=b"").close()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return is_met

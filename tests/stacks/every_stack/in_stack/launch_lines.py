"""launch_lines.py FOLDER: starts each launch in FOLDER/launches.json as far as it needs no card.

Importing vllm is slow, so this process does it once, with every opt-in patch that has launch rules,
and forks for each launch. It writes the outcome of launch N to N.json, and vllm's flags to
flags.json.
"""

import argparse
import gc
import json
import logging
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_ascend import _build_info, utils
from vllm_ascend.ascend_config import init_ascend_config

import torch_npu
from dsv4_patch.launch.rule import discover_rules
from dsv4_patch.launch.traits import Trait
from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.overlay.settings import Settings
from dsv4_patch.overlay.source import Upstream
from dsv4_patch.overlay.start_up import Refusal, logger, summary

parser = FlexibleArgumentParser()
command = ServeSubcommand()
serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
overlay = current_overlay()
keys_read, warnings = set(), []
# The connectors import this, and only their worker side uses it.
sys.modules["mooncake"] = sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=None)


class Watched(dict):
    def get(self, key, default=None):
        keys_read.add(key)
        return super().get(key, default)


def keep_warning(record):
    """A filter, because some releases remove a logger's handlers while they build the config."""
    if record.levelno == logging.WARNING:
        warnings.append(record.getMessage())
    return True


def become(variables, card, package):
    """Makes this fork look like a process that was started with these."""
    os.environ.update({"VLLM_ASCEND_DSV4_ENABLE": ""} | variables)
    overlay.settings = Settings.read(os.environ, overlay.patches)
    for patch in overlay.patches:
        # An opt-in patch that does not fit this release would add a warning of its own.
        if overlay.settings.why_off(patch) or (patch.opt_in_group and not overlay.fits(patch)):
            overlay.undo(patch.name)
    if package:
        overlay.upstream = Upstream({**overlay.upstream.roots, "vllm_ascend": Path(package)})
        import_module("dsv4_patch.patches._live_facts")._installed_release.cache_clear()
    if card == "A5":
        _build_info.__device_type__ = card
        torch_npu.npu.get_soc_version = lambda: 260
        utils._ascend_device_type = None
        with suppress(ImportError):
            import_module("vllm_ascend.device.device_config").get_device_config.cache_clear()


def start(words):
    """Returns the names of the patches that the server needs."""
    given = parser.parse_args(["serve", *words])
    command.validate(given)
    given.model = given.model_tag
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config()
    needed = [patch.name for patch in overlay.patches if patch.affects(config)]
    DefaultModelLoader(config.load_config)
    config.additional_config = Watched(config.additional_config, refresh=True)
    init_ascend_config(config)
    with set_current_vllm_config(config):
        getattr(utils, "enable_dsa_cp", bool)()
    return needed


def outcome(words, **process):
    become(**process)
    logger.addFilter(keep_warning)
    found = {"failure": "", "refusal": "", "needed": None}
    try:
        found["needed"] = start(words)
    except BaseException as error:
        found["failure"] = traceback.format_exc()[-600:]
        found["refusal"] = str(error) if isinstance(error, Refusal) else ""
    return found | {"warnings": warnings, "keys_read": sorted(keys_read)}


def kind(action):
    if action.nargs == 0:
        return "switch"
    return "one" if action.nargs is None else "several"


folder = Path(sys.argv[1])
flags = {
    name: kind(action)
    for name, action in serve._option_string_actions.items()
    if not isinstance(action, argparse._HelpAction)
}
(folder / "flags.json").write_text(json.dumps(flags))
# vllm inspects a model class in a new process, and keeps the answer for the forks.
AsyncEngineArgs(model=str(folder / "v4")).create_model_config()
# Every launch would repeat this work.
get_quantization_config("fp8")
discover_rules()
if not Trait.V1_RUNNER.is_found(overlay.upstream):
    import_module("vllm_ascend.patch.worker")
summary(overlay)
gc.freeze()
for index, launch in enumerate(json.loads((folder / "launches.json").read_bytes())):
    if not os.fork():
        (folder / f"{index}.json").write_text(json.dumps(outcome(**launch)))
        os._exit(0)
    os.wait()

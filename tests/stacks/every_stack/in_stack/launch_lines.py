"""Prints what the real vllm makes of its flags, and of each launch line in a JSON file."""

import argparse
import json
import os
import sys
import traceback
from pathlib import Path

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_ascend import utils
from vllm_ascend.ascend_config import init_ascend_config

parser = FlexibleArgumentParser()
command = ServeSubcommand()
serve = command.subparser_init(parser.add_subparsers(dest="subparser"))
keys_read = set()


class Watched(dict):
    def get(self, key, default=None):
        keys_read.add(key)
        return super().get(key, default)


def start(words):
    """As far as a worker gets before it needs a card."""
    given = parser.parse_args(["serve", *words])
    command.validate(given)
    given.model = given.model_tag
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config()
    DefaultModelLoader(config.load_config)
    config.additional_config = Watched(config.additional_config, refresh=True)
    init_ascend_config(config)
    with set_current_vllm_config(config):
        getattr(utils, "enable_dsa_cp", bool)()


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
# Once, as it starts a process.
AsyncEngineArgs(model=str(folder / "v4")).create_model_config()
for index, (variables, words) in enumerate(json.loads((folder / "lines.json").read_bytes())):
    if not os.fork():
        os.environ.update(variables)
        failure = ""
        try:
            start(words)
        except BaseException:
            failure = traceback.format_exc()[-600:]
        (folder / f"{index}.json").write_text(json.dumps([failure, sorted(keys_read)]))
        os._exit(0)
    os.wait()

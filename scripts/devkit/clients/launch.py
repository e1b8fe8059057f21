"""Installs all that a run needs, and starts it where there is no network but loopback."""

import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from devkit.cache import step, with_our_packages
from devkit.clients.selection import select
from devkit.image import ending, temporary_image
from devkit.loopback import on_loopback_only
from devkit.stacks import stack_prefix
from devkit.tools import tools_python


def main() -> int:
    selection = select(sys.argv[1:])
    # The server and the clients have sessions of their own, so only our clean-up stops them.
    for each in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.default_int_handler)
    for client, _ in selection.trials:
        client.install()
    try:
        with ExitStack() as stack:
            if selection.keep:
                selection.keep.mkdir(parents=True, exist_ok=True)
                folder = mkdtemp(prefix="run-", dir=selection.keep.resolve())
                print(f"The requests, prompts and logs go to {folder}", file=sys.stderr)
            else:
                folder = stack.enter_context(TemporaryDirectory(prefix="dsv4-clients-"))
            statuses = [_run(name, Path(folder, name)) for name in selection.stacks]
    except KeyboardInterrupt:
        return 130
    return int(any(statuses))


def _run(stack_name: str, folder: Path) -> int:
    stack_prefix(stack_name)
    with ExitStack() as stack:
        with step(f"installing the overlay on {stack_name}"):
            image = stack.enter_context(temporary_image(stack_name))
        program = (tools_python(), "-m", "devkit.clients.isolated")
        command = on_loopback_only(*program, image.stack, image.folder, folder, *sys.argv[1:])
        process = subprocess.Popen(command, env=with_our_packages(), start_new_session=True)
        return stack.enter_context(ending(process)).wait()

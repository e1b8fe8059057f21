"""Runs in an image: imports vllm's heavy dependencies once, then forks a Python for each request.

It never imports vllm, so each child meets the overlay's hook under its own variables. A child can
become a zygote in its turn, for all the servers that have those variables: it runs `vllm serve` up
to the point where the command line is read. Requests come from forking.py, on the standard input.
"""

import gc
import json
import os
import runpy
import signal
import site
import socket
import struct
import sys
from contextlib import suppress
from importlib import import_module
from tempfile import TemporaryFile
from typing import Any

_HEAVY = (
    *("torch", "torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor"),
    *("torchvision", "networkx", "pandas", "scipy.linalg", "scipy.signal", "numba"),
    *("transformers.modeling_utils", "transformers.processing_utils", "xgrammar"),
    *("openai.types.chat", "openai.types.responses", "fastapi", "aiohttp"),
    "mistral_common.tokens.tokenizers.mistral",
)
_LONGEST_REQUEST = 1 << 17


def _fork_for_each_request() -> list[str]:
    """Returns only in a child, with the arguments that it is to run."""
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, files, *_ = socket.recv_fds(requests, _LONGEST_REQUEST, 4)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for file in files:
                os.close(file)
    *streams, reports = files
    _fork_and_report(streams, reports)
    arguments, variables = json.loads(request)
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    return list(arguments)


def _fork_and_report(streams: list[int], reports: int) -> None:
    """Returns in a new child. Its process id is reported, and later its exit status."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if child := os.fork():
        for stream in streams:
            os.close(stream)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with suppress(BrokenPipeError):
            os.write(reports, struct.pack("i", status))
        os._exit(0)
    os.setsid()
    os.write(reports, struct.pack("i", os.getpid()))
    os.close(reports)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)


def _run_as_python_would(arguments: list[str]) -> None:
    # This runs the overlay's .pth file again, under the child's variables.
    site.addsitedir(site.getsitepackages()[0])
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", source, *rest]:
            sys.argv = ["-c", *rest]
            exec(source, {"__name__": "__main__"})
        case ["--servers", vllm]:
            _fork_servers(vllm)
        case _:
            _run_script(arguments)


def _run_script(arguments: list[str]) -> None:
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))
    runpy.run_path(arguments[0], run_name="__main__")


def _fork_servers(vllm: str) -> None:
    """Each server's log begins with what was printed before the fork, as in a cold start."""
    zygote = os.getpid()
    with TemporaryFile() as printed:
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)

    def become_a_server() -> None:
        sys.stdout.flush()
        text = os.pread(1, os.fstat(1).st_size, 0)
        sys.argv = _fork_for_each_request()
        os.write(1, text)

    def fork_and_parse(parser: Any) -> Any:
        type(parser).parse_args = parse
        become_a_server()
        return parser.parse_args()

    try:
        sys.argv = [vllm, "serve"]
        parser_class = import_module("vllm.utils.argparse_utils").FlexibleArgumentParser
        parse, parser_class.parse_args = parser_class.parse_args, fork_and_parse
        _run_script(sys.argv)
    finally:
        # vllm has failed before the fork, so each server is to fail with that error.
        if os.getpid() == zygote:
            become_a_server()


if __name__ == "__main__":
    for name in _HEAVY:
        with suppress(ImportError):
            import_module(name)
    assert "vllm" not in sys.modules
    _run_as_python_would(_fork_for_each_request())

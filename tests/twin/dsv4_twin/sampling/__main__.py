"""Runs an `Engine` for a test in another process.

The arguments are a model folder and the engine's flags. Each line of input is a JSON list of a
method's name and its arguments. Each line of output is that call's result.
"""

import json
import os
import sys
from pathlib import Path

from dsv4_twin.sampling.tokenizer import write_tokenizer

# vllm logs to standard output, so send that to standard error and keep the real one for results.
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

if __name__ == "__main__":
    from dsv4_twin.sampling.engine import Engine

    folder, *flags = sys.argv[1:]
    config = json.loads(Path(folder, "config.json").read_bytes())
    write_tokenizer(Path(folder), config["vocab_size"])
    engine = Engine(["--model", folder, *flags])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(engine, method)(*arguments)), file=answers, flush=True)

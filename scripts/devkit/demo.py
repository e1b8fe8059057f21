"""Serve DeepSeek-V4 from real vllm and vllm-ascend with no NPU: scripted chat, then real logits."""

import argparse
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from devkit.cache import step
from devkit.image import Image
from devkit.models import TINY_V4, write_model
from devkit.server import (
    FORK,
    OVERLAY_ON,
    PRODUCTION_FLAGS,
    RC3_V4,
    ServerExited,
    mtp,
    serve,
)
from devkit.stacks import RC3
from devkit.twin import (
    FP32,
    TOLERANCE,
    W8A8,
    random_prompts,
    serve_on_twin,
    start_oracle,
    write_checkpoint,
)

_SCRIPTED = (
    "The chat replies are SCRIPTED: there is no NPU and no trained model. The API server,\n"
    "tokenizer, scheduler and KV manager are real; a stand-in worker recites the raw output."
)
_REAL_NUMBERS = (
    "Real numbers: vllm-ascend's own worker runs a tiny, random W8A8 checkpoint with MTP,\n"
    "   on PyTorch stand-ins for the NPU's ops"
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="store_true", help="leave the server up until Ctrl-C")
    keep_serving = parser.parse_args().serve
    # The server has a session of its own, so only our clean-up stops it.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        with TemporaryDirectory(prefix="dsv4-demo-") as folder:
            return _demonstrate(Path(folder), keep_serving)
    except ServerExited as log:
        raise SystemExit(f"\n{log}\nvllm serve did not start.") from None
    except KeyboardInterrupt:
        return 130


def _demonstrate(folder: Path, keep_serving: bool) -> int:
    _say(f"{_SCRIPTED}\n\n1. Build vllm-ascend {RC3} and its vllm for a CPU")
    image = Image.create(RC3, folder / "image")
    model = write_model(folder / "DeepSeek-V4-tiny", TINY_V4)
    _say(f"  ready in {image.stack}\n\n2. Try the V4 flags on the stock image")
    with step("starting vllm serve"):
        refusal = _stock_refusal(image, model)
    _say(f"  stock refuses: {refusal}\n\n3. Install the overlay, and switch it on")
    with step("pip install ."):
        image.install_overlay()
    _say("  export VLLM_ASCEND_APPLY_DSV4_PATCH=1\n\n4. The same line, async scheduling and MTP on")
    with ExitStack() as running:
        with step("starting vllm serve"):
            server = running.enter_context(
                serve(image, model, PRODUCTION_FLAGS, **RC3_V4, **OVERLAY_ON)
            )
        applied = server.log.read_text().partition("dsv4-patch applied")[2].partition(";")[0]
        _say(f"  dsv4-patch applied{applied}\n\n5. dsv4-patch smoke {server.url}\n")
        smoke = subprocess.run([image.command, "smoke", server.url], env=image.environment())
        _say(f"\n{_SCRIPTED}\n\n6. {_REAL_NUMBERS}")
        is_exact = _compare_logits(image, folder)
        if keep_serving:
            _say(f"\nServing at {server.url}/v1 until Ctrl-C. The log is {server.log}")
            _say('Choose a reply with "vllm_xargs": {"script": "..."} in a request.')
            return server.process.wait()
        return smoke.returncode or int(not is_exact)


def _compare_logits(image: Image, folder: Path) -> bool:
    with step("writing the checkpoint"):
        checkpoint = write_checkpoint(image, folder / "DeepSeek-V4-tiny-W8A8", "--w8a8")
    sizes = ("--max-model-len", "1024", "--max-num-seqs", "2", "--max-num-batched-tokens", "384")
    flags = (*sizes, *W8A8, *mtp(1), "--async-scheduling", "--enforce-eager")
    rows, errors = [], {}
    with start_oracle(image) as oracle:
        for name, switch in (("stock", {}), ("patched", OVERLAY_ON)):
            variables = RC3_V4 | FP32 | FORK | switch
            with (
                step(f"serving it, {name}"),
                serve_on_twin(image, checkpoint, flags, **variables) as twin,
            ):
                run = twin.generate(random_prompts(110, 760), 40)
            errors[name] = error = oracle.logit_error(checkpoint, run)
            accepted = f"{run.accepted} of {run.drafted}"
            rows.append(f"  {name:9}{error.worst:<13.2g}{error.median:<14.2g}{accepted}")
    _say(f"\n  Logit error against transformers, over {error.rows} positions:\n")
    _say("\n".join([f"  {'':9}{'worst':13}{'median':14}drafts accepted", *rows]))
    return errors["patched"].worst < TOLERANCE


def _stock_refusal(image: Image, model: Path) -> str:
    try:
        with serve(image, model, PRODUCTION_FLAGS, **RC3_V4):
            raise SystemExit("The stock image took the flags, so it is not stock.")
    except ServerExited as log:
        last_line = str(log).strip().rpartition("\n")[2]
        if "deepseek_v4" not in last_line:
            raise
        return last_line.rpartition("Error: ")[2].partition(" (")[0].strip("'")


def _say(text: str) -> None:
    print(text, flush=True)

"""fastokens, which the images of vllm-ascend 0.30 and later have. The stacks are built without."""

import sys
from pathlib import Path

from devkit.cache import CACHE, cached, step
from devkit.tools import pip_install

OLDEST, NEWEST = "0.2.0", "0.3.5"
# VLLM_USE_FASTOKENS=1 does this too, but from vllm 0.35.0 it asks for a later version than NEWEST.
_SITECUSTOMIZE = "import fastokens\n\nfastokens.patch_transformers()\n"


def fastokens_folder(version: str = NEWEST) -> Path:
    """A folder for PYTHONPATH."""

    def install(folder: Path) -> None:
        with step(f"installing fastokens {version}"):
            pip_install(Path(sys.executable), "--target", folder, f"fastokens=={version}")

    return cached(CACHE / f"fastokens-{version}", version, install)


def serving_with_fastokens() -> dict[str, str]:
    """The variables with which vllm uses fastokens for every tokenizer."""

    def write(folder: Path) -> None:
        (folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)

    switch = cached(CACHE / "fastokens-on", _SITECUSTOMIZE, write)
    return {"PYTHONPATH": f"{switch}:{fastokens_folder()}"}

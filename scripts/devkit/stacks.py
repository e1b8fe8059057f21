"""A stack is one Ascend image's Python packages, unedited, on a CPU build of torch."""

import shutil
from dataclasses import dataclass
from inspect import getsource
from pathlib import Path

from devkit.cache import CACHE, REPO, cached, digest, run, step
from devkit.tools import RESOLVE_AS_OF, conda_install, pip_install


@dataclass(frozen=True)
class Stack:
    vllm: str
    vllm_ascend: str | None
    torch: str
    pins: tuple[str, ...]


RC3 = "0.13.0rc3"
STACKS = {
    RC3: Stack(
        vllm="0.13.0",
        vllm_ascend="0.13.0rc3",
        torch="2.8.0",
        pins=("numpy<2", "fastapi<0.124", "opencv-python-headless<=4.11.0.86"),
    ),
    "0.20.2rc1": Stack("0.20.2", "0.20.2rc1", "2.10.0", ("transformers==5.5.3", "fastapi<0.124")),
    "0.23.0": Stack("0.23.0", "0.23.0", "2.10.0", ("transformers==5.5.4", "fastapi<0.124")),
    "0.26.0rc1": Stack("0.26.0", "0.26.0rc1", "2.10.0", ("transformers==5.14.1",)),
    "0.30.0rc2": Stack("0.30.0", "0.30.0rc2", "2.10.0", ("transformers==5.14.1",)),
    "0.35.0rc1": Stack("0.35.0", "0.35.0rc1", "2.13.0", ("transformers==5.19.0",)),
    "vllm-0.36.0": Stack("0.36.0", None, "2.13.0", ()),
}
# The releases between those. Their model and cache tests run on request, as evidence for the lock.
ON_REQUEST = {
    "0.21.0rc1": Stack("0.22.1", "0.21.0rc1", "2.10.0", STACKS["0.23.0"].pins),
    "0.22.1rc1": Stack("0.22.1", "0.22.1rc1", "2.10.0", STACKS["0.23.0"].pins),
    "0.23.0rc1": Stack("0.23.0", "0.23.0rc1", "2.10.0", STACKS["0.23.0"].pins),
    "0.24.0rc1": Stack("0.24.0", "0.24.0rc1", "2.10.0", ("transformers==5.13.0",)),
    **{
        f"{vllm}rc1": Stack(vllm, f"{vllm}rc1", "2.10.0", STACKS["0.26.0rc1"].pins)
        for vllm in ("0.25.1", "0.27.1", "0.28.0", "0.29.0")
    },
}
# The vllm of the older official image, `deepseekv4`. This published vllm-ascend has no V4 model, so
# only the front end is tested on it.
FRONT_END_ONLY = {"0.18.0": Stack("0.18.0", "0.18.0", "2.9.1", ("fastapi<0.124",))}
RECIPES = STACKS | ON_REQUEST | FRONT_END_ONLY

_ORACLE = "transformers==5.14.1"
_BUILD_TOOLS = ("setuptools<81", "setuptools-scm", "setuptools-rust", "wheel", "jinja2")
# vllm-ascend's own list also names torch-npu and triton-ascend, which need CANN.
_ASCEND_REQUIREMENTS = ("numba", "scipy", "pandas", "msgpack", "decorator")
_COMPILE_NOTHING = {
    "VLLM_TARGET_DEVICE": "empty",
    "SOC_VERSION": "ascend910b1",
    "COMPILE_CUSTOM_KERNELS": "0",
    "CARGO": "/bin/false",
    "RUSTC": "/bin/false",
}


def stack_prefix(name: str) -> Path:
    """Build the stack if need be. It holds the torch_npu stand-in, but not the overlay."""
    stack = RECIPES[name]
    recipe = digest(stack, RESOLVE_AS_OF, _BUILD_TOOLS, _ASCEND_REQUIREMENTS, getsource(_build))
    prefix = cached(CACHE / "stacks" / name, recipe, lambda folder: _build(stack, folder))
    _install_twin(prefix)
    return prefix


def oracle_python() -> Path:
    """A Python whose transformers has DeepSeek-V4. The one in 0.13.0rc3's stack is too old."""
    base = stack_prefix(RC3) / "bin" / "python"

    def build(folder: Path) -> None:
        with step(f"installing the oracle, {_ORACLE}"):
            run(base, "-m", "venv", "--system-site-packages", "--without-pip", folder)
            pip_install(folder / "bin" / "python", _ORACLE, "numpy<2")

    return cached(CACHE / "stacks" / "oracle", digest(_ORACLE, RESOLVE_AS_OF), build) / "bin/python"


def stack_sources(name: str) -> dict[str, Path]:
    """The folder of each upstream package."""
    sources = stack_prefix(name) / "src"
    return {"vllm": sources / "vllm/vllm", "vllm_ascend": sources / "vllm-ascend/vllm_ascend"}


def _build(stack: Stack, prefix: Path) -> None:
    python = prefix / "bin" / "python"
    with step(f"installing Python and torch {stack.torch} for the CPU"):
        specs = ("python 3.11.*", f"pytorch {stack.torch}.* cpu_generic*", "torchvision", "pip")
        conda_install(prefix, *specs)
        pip_install(python, *_BUILD_TOOLS)
    with step(f"installing vllm {stack.vllm} from source"):
        # pip refuses the download if it calls itself "+empty".
        source = _unpack_sdist(prefix, "vllm", stack.vllm, VLLM_VERSION_OVERRIDE=stack.vllm)
        overrides = prefix / "overrides.txt"
        overrides.write_text(f"torch=={stack.torch}\ntriton; sys_platform == 'none'\n")
        pip_install(
            python,
            *("--no-build-isolation-package", "vllm", "--overrides", overrides, "-e", source),
            *stack.pins,
            *_ASCEND_REQUIREMENTS,
            **_COMPILE_NOTHING,
        )
    if stack.vllm_ascend is None:
        return
    with step(f"installing vllm-ascend {stack.vllm_ascend} from source"):
        source = _unpack_sdist(prefix, "vllm-ascend", stack.vllm_ascend)
        pip_install(python, "--no-deps", "--no-build-isolation", "-e", source, **_COMPILE_NOTHING)


def _unpack_sdist(prefix: Path, project: str, version: str, **variables: str) -> Path:
    sources = prefix / "src"
    run(
        *(prefix / "bin" / "python", "-m", "pip", "download", "--dest", sources, "--no-deps"),
        *("--no-build-isolation", "--no-binary", project, f"{project}=={version}"),
        **_COMPILE_NOTHING,
        **variables,
    )
    (archive,) = sources.glob("*.tar.gz")
    run("tar", "-xzf", archive, "-C", sources)
    archive.unlink()
    return (sources / archive.name.removesuffix(".tar.gz")).rename(sources / project)


def _install_twin(prefix: Path) -> None:
    twin = REPO / "tests" / "twin"

    def install(folder: Path) -> None:
        with step("installing the torch_npu stand-in"):
            shutil.copytree(twin, folder, dirs_exist_ok=True)
            pip_install(prefix / "bin" / "python", "--reinstall", "--no-deps", folder)

    recipe = digest(files=[*twin.rglob("*.py"), twin / "pyproject.toml"])
    cached(prefix / "src" / "twin", recipe, install)

"""Build an op package: a wheel of the kernels, compiled for one SoC by this machine's CANN."""

import argparse
import base64
import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from dsv4_patch.kernels.package import (
    FORMAT,
    MANIFEST,
    TARGETS,
    Build,
    cann_version,
    manifest_for,
    package_name,
)


def what_is_missing() -> Iterator[str]:
    if not cann_version():
        yield "a CANN toolkit in ASCEND_HOME_PATH"
    yield from (
        f"{each} in PATH" for each in ("bisheng", "bishengir-compile") if not shutil.which(each)
    )
    for distribution in ("triton-ascend", "torch"):
        try:
            version(distribution)
        except PackageNotFoundError:
            yield f"the Python package {distribution}"


def target_for(soc: str) -> tuple[Any, dict[str, Any]]:
    """Prepares Triton to compile with no card. Returns its target, and its back end's globals."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import make_backend

    target = GPUTarget("npu", TARGETS[soc], 0)
    backend = make_backend(target).add_stages.__globals__
    # The back end would ask the driver for the card's name, whatever the target says.
    backend["NPUUtils"] = lambda: SimpleNamespace(get_arch=lambda: target.arch)
    return target, backend


def compiled_files(soc: str) -> dict[str, bytes]:
    import triton

    from dsv4_patch.kernels.catalogue import published_variants

    files, (target, _) = {}, target_for(soc)
    for variant in published_variants():
        print(f"compiling {variant.name}", flush=True)
        kernel = triton.compile(variant.source, target=target)
        metadata = json.dumps(kernel.metadata._asdict(), default=vars)
        files[f"{variant.name}/kernel.json"] = metadata.encode()
        files[f"{variant.name}/kernel.npubin"] = kernel.kernel
    return files


def write_wheel(folder: Path, build: Build, compiled: dict[str, bytes]) -> Path:
    name = package_name(build.soc)
    release = (
        f"{FORMAT}+cann{re.sub(r'[^a-z0-9]+', '.', build.cann.lower())}.src{build.sources[:8]}"
    )
    about = f"{name}-{release}.dist-info"
    contents = compiled | {MANIFEST: manifest_for(build, compiled)}
    files = {f"{name}/{path}": content for path, content in contents.items()}
    files[f"{about}/METADATA"] = (
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n"
        f"Summary: dsv4-patch's kernels for {build.soc} with CANN {build.cann}\n"
    ).encode()
    files[f"{about}/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = [f"{path},sha256={_digest(content)},{len(content)}" for path, content in files.items()]
    files[f"{about}/RECORD"] = "\n".join((*record, f"{about}/RECORD,,\n")).encode()

    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name}-{release}-py3-none-any.whl"
    with ZipFile(partial := wheel.with_suffix(".part"), "w") as archive:
        for path, content in files.items():
            archive.writestr(ZipInfo(path), content, ZIP_DEFLATED)
    return partial.replace(wheel)


def _digest(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()


def build_package(soc: str, folder: Path) -> Path:
    if missing := list(what_is_missing()):
        raise SystemExit(
            f"No wheel was built, as this machine lacks {', '.join(missing)}. Run it in a "
            "vllm-ascend image, after CANN's set_env.sh; or use --check, which needs no CANN."
        )
    return write_wheel(folder, Build.here(soc), compiled_files(soc))


def main() -> None:
    command = argparse.ArgumentParser(description=__doc__)
    command.add_argument("soc", choices=TARGETS)
    command.add_argument("folder", type=Path)
    print(build_package(**vars(command.parse_args())))


if __name__ == "__main__":
    main()

"""Downloads the Python source of published releases. Nothing in a download is built or run."""

import os
import tarfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from packaging.version import Version
from pypi_simple import PYPI_SIMPLE_ENDPOINT, DistributionPackage, PyPISimple

from devkit.cache import CACHE, cached, step

# vllm-ascend's Dockerfile names the vllm that it is for.
_DOCKERFILE = "Dockerfile"


class CouldNotCheck(Exception):
    pass


@cache
def published(project: str) -> dict[Version, DistributionPackage]:
    """Each version's sdist, or a wheel where it has none."""
    files = [each for each in _index().get_project_page(project).packages if each.version]
    files.sort(key=lambda each: each.package_type == "sdist")
    return {Version(str(each.version)): each for each in files}


def latest(project: str) -> Version:
    return max(version for version, file in published(project).items() if not file.is_yanked)


def package_folder(project: str, version: Version) -> Path:
    package = project.replace("-", "_")
    folder = CACHE / "sources" / f"{project}-{version}"

    def fetch(destination: Path) -> None:
        if version not in published(project):
            newest = ", ".join(map(str, sorted(published(project))[-5:]))
            raise CouldNotCheck(f"{project} has no release {version}. Its newest are {newest}")
        with step(f"fetching {project} {version}"), TemporaryDirectory() as scratch:
            file, archive = published(project)[version], Path(scratch, "archive")
            _index().download_package(file, archive, verify=bool(file.digests), timeout=120)
            unpack_sources(archive, package, destination, is_wheel=file.package_type != "sdist")

    return cached(folder, f"Python files and {_DOCKERFILE}", fetch) / package


def unpack_sources(archive: Path, package: str, destination: Path, is_wheel: bool) -> None:
    for path, content in _wheel_files(archive) if is_wheel else _sdist_files(archive):
        if path.parts[0] in (package, _DOCKERFILE) and ".." not in path.parts:
            (destination / path).parent.mkdir(parents=True, exist_ok=True)
            (destination / path).write_bytes(content)


def _index() -> PyPISimple:
    return PyPISimple(os.environ.get("PIP_INDEX_URL") or PYPI_SIMPLE_ENDPOINT)


def _sdist_files(archive: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    with tarfile.open(archive) as tar:
        for entry in tar:
            is_wanted = entry.name.endswith((".py", f"/{_DOCKERFILE}"))
            if entry.isfile() and is_wanted and (file := tar.extractfile(entry)):
                yield PurePosixPath(entry.name.partition("/")[2]), file.read()


def _wheel_files(archive: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    with ZipFile(archive) as wheel:
        for name in wheel.namelist():
            if name.endswith(".py"):
                yield PurePosixPath(name), wheel.read(name)

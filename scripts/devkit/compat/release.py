"""What is checked: a vllm-ascend with its vllm, or a vllm alone, published or in a folder."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import InvalidVersion, Version

from devkit.compat.index import CouldNotCheck, package_folder
from dsv4_patch.overlay.seams import Seam
from dsv4_patch.overlay.source import Upstream

_ASCEND_MODEL = Seam.parse("vllm_ascend.models.deepseek_v4")
_VLLM_MODEL = Seam.parse("vllm.models.deepseek_v4 | vllm.model_executor.models.deepseek_v4")
_ALONE = "vllm-"

Source = Version | Path


@dataclass(frozen=True)
class Release:
    vllm: Source
    vllm_ascend: Source | None = None

    @classmethod
    def choose(cls, given: str | None, vllm: str | None) -> "Release":
        """Each argument is a version or a folder. `given` may also be a name like vllm-0.36.0."""
        if given and given.startswith(_ALONE) and not Path(given).is_dir():
            vllm, given = given.removeprefix(_ALONE), None
        if given and Path(given).is_dir() and not _package_in(Path(given), "vllm_ascend"):
            given, vllm = None, given
        ascend = _source(given, "vllm_ascend") if given else None
        return cls(_source(vllm, "vllm") if vllm else _partner(ascend), ascend)

    @property
    def is_published(self) -> bool:
        return not any(isinstance(each, Path) for each in (self.vllm, self.vllm_ascend))

    @property
    def name(self) -> str:
        """The name in the lock. For a published release, `named` accepts it."""
        if self.vllm_ascend is None:
            return f"{_ALONE}{self.vllm}"
        is_usual = self.is_published and self.vllm == _partner(self.vllm_ascend)
        return str(self.vllm_ascend) if is_usual else f"{self.vllm_ascend} {_ALONE}{self.vllm}"

    @classmethod
    def named(cls, name: str) -> "Release":
        given, _, vllm = name.partition(f" {_ALONE}")
        return cls.choose(given, vllm)

    def __str__(self) -> str:
        ascend = f"vllm-ascend {self.vllm_ascend} with " if self.vllm_ascend else ""
        return f"{ascend}vllm {self.vllm}"

    @cached_property
    def upstream(self) -> Upstream:
        sources = {"vllm-ascend": self.vllm_ascend, "vllm": self.vllm}
        return Upstream(
            {
                project.replace("-", "_"): (
                    source if isinstance(source, Path) else package_folder(project, source)
                )
                for project, source in sources.items()
                if source
            }
        )

    @property
    def model(self) -> str | None:
        """The module of the V4 model that this release would run."""
        found = self.upstream.find(_ASCEND_MODEL if self.vllm_ascend else _VLLM_MODEL)
        return found.module if found else None


def _source(given: str, package: str) -> Source:
    if Path(given).is_dir():
        found = _package_in(Path(given), package)
        if not found:
            raise CouldNotCheck(f"{given} holds no {package} package")
        return found
    try:
        # Images report versions like 0.13.0+empty.
        return Version(Version(given).public)
    except InvalidVersion:
        raise CouldNotCheck(f"{given} is neither a version nor a folder") from None


def _package_in(folder: Path, package: str) -> Path | None:
    """Finds a package in a checkout, site-packages or a folder of checkouts, or as `folder`."""
    folder = folder.resolve()
    places = (folder / package, folder / package.replace("_", "-") / package, folder)
    found = (each for each in places if each.name == package and (each / "__init__.py").is_file())
    return next(found, None)


def _partner(ascend: Source | None) -> Source:
    """The vllm that a vllm-ascend's Dockerfile names. 0.21.0rc1 does not run on vllm 0.21.0."""
    if isinstance(ascend, Version):
        found = _dockerfiles_vllm(package_folder("vllm-ascend", ascend))
        return found or Version(ascend.base_version)
    if ascend:
        beside = _package_in(ascend.parent, "vllm") or _package_in(ascend.parents[1], "vllm")
        if found := beside or _dockerfiles_vllm(ascend):
            return found
    raise CouldNotCheck(f"nothing says which vllm {ascend} is for: name it with --vllm")


def _dockerfiles_vllm(package: Path) -> Source | None:
    dockerfile = package.parent / "Dockerfile"
    tag = re.search(r"VLLM_TAG=v(\S+)", dockerfile.read_text()) if dockerfile.is_file() else None
    return _source(tag[1], "vllm") if tag else None

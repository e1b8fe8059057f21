import json
import shutil

import pytest

from dsv4_patch.kernels.build import write_wheel
from dsv4_patch.kernels.package import Build, UnusablePackage, installed_package

HERE = Build("A2", "8.5.1", "3.2.0", "ab" * 32)
FILES = {"one/kernel.json": b"{}", "one/kernel.npubin": b"\x7fELF", "one-more/kernel.json": b"[]"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(build=HERE):
        shutil.unpack_archive(
            write_wheel(tmp_path / "dist", build, FILES), tmp_path / "site", "zip"
        )
        monkeypatch.syspath_prepend(tmp_path / "site")
        return tmp_path / "site" / f"dsv4_patch_ops_{build.soc.lower()}"

    return install


def test_none_is_installed():
    assert installed_package(HERE) is None


def test_one_that_matches_gives_each_variants_own_files(install):
    install(HERE._replace(soc="A3"))
    folder = install()
    package = installed_package(HERE)
    names = ("kernel.json", "kernel.npubin")
    assert package.files_of("one") == {name: str(folder / "one" / name) for name in names}
    assert package.files_of("another") == {}


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("soc", "A3", "the SoC A3, not A2"),
        ("cann", "9.1.RC1", "CANN 9.1.RC1, not 8.5.1"),
        ("triton", "3.2.2", "triton-ascend 3.2.2, not 3.2.0"),
        ("sources", "cd" * 32, "the sources cdcd"),
    ],
)
def test_a_mismatch_is_named(install, field, value, said):
    folder = install(HERE._replace(**{field: value}))
    with pytest.raises(UnusablePackage, match=f"{folder} is not loaded: it is for {said}"):
        installed_package(HERE)


@pytest.mark.parametrize(
    ("file", "content", "said"),
    [
        ("one/kernel.npubin", b"\x7fEL", "one/kernel.npubin is damaged"),
        ("one/kernel.json", None, "it is damaged: FileNotFoundError"),
        ("manifest.json", None, "it is damaged: FileNotFoundError"),
        ("manifest.json", b'{"format": 1, "bui', "it is damaged: JSONDecodeError"),
        ("manifest.json", b'{"format": 1}', "it is damaged: KeyError"),
        ("manifest.json", b"[]", "it is damaged: TypeError"),
        ("manifest.json", b'{"format": 2}', "has format 2, not 1"),
    ],
)
def test_damage_is_named(install, file, content, said):
    path = install() / file
    path.unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(UnusablePackage, match=said):
        installed_package(HERE)


def test_the_manifests_format(install):
    manifest = json.loads((install() / "manifest.json").read_bytes())
    assert (manifest["format"], sorted(manifest["files"])) == (1, sorted(FILES))
    assert manifest["build"] == {
        "soc": "A2",
        "cann": "8.5.1",
        "triton": "3.2.0",
        "sources": "ab" * 32,
    }
    assert manifest["files"]["one/kernel.json"].startswith("44136fa355b3678a")

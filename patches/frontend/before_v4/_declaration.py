"""The declaration that the patches share which add V4 to one of vllm's registries."""

from dsv4_patch.overlay import Patch
from dsv4_patch.overlay.evidence import Evidence, has
from dsv4_patch.patches._servers import V4_FLAG_VALUE
from dsv4_patch.patches.frontend._declaration import frontend_patch

PACKAGE = __name__.rpartition(".")[0]
# In the `deepseekv4` image, this module registers classes of its own under the same names.
_IMAGE_REGISTERS = "vllm_ascend.patch.platform.patch_deepseek_v4_agentic"


def vllm_registers_v4(registry_module: str) -> Evidence:
    return Evidence(
        f"{registry_module} has an entry for V4", has(registry_module, repr(V4_FLAG_VALUE))
    )


def registry_patch(
    name: str,
    *,
    symptom: str,
    upstream: str,
    table: str,
    entry: str,
    not_needed_if: tuple[Evidence, ...],
    builds_on: tuple[str, ...] = (),
) -> Patch:
    """Declares a patch that puts `entry`, a `module:Class` of this folder, into `table`."""
    patch = frontend_patch(
        name,
        symptom=symptom,
        upstream=upstream,
        delete_when="vllm before 0.20.0 is no longer supported",
        not_needed_if=not_needed_if,
        builds_on=builds_on,
    )
    patch.releases = {"vllm": ">=0.13.0,<0.20"}
    module_and_class = tuple(f"{PACKAGE}.{entry}".split(":"))
    patch.registers(table, V4_FLAG_VALUE, module_and_class, after=_IMAGE_REGISTERS)
    return patch

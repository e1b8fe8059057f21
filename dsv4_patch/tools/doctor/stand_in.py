"""As much of a VllmConfig as patches ask about, to tell which of them a launch needs."""

from types import SimpleNamespace

from dsv4_patch.checkpoint import V4_ARCHITECTURE
from dsv4_patch.tools.doctor.server import DRAFTS, Server


def vllm_config_of(server: Server) -> SimpleNamespace:
    def text(flag: str) -> str:
        return " ".join(server.launch.flags.get(flag, ()))

    def size(kind: str) -> int:
        """Patches ask only whether there are several, as there may be if it is unknown."""
        return 1 if text(f"--{kind}-parallel-size") in ("", "1") else 2

    keys = server.config or {"architectures": [V4_ARCHITECTURE], "compress_ratios": ()}
    method = next((each for each in ("dspark", "mtp") if each in text(DRAFTS)), None)
    is_caching = "--no-enable-prefix-caching" not in server.launch.flags
    return SimpleNamespace(
        model_config=SimpleNamespace(
            architectures=keys.get("architectures") or (),
            hf_text_config=SimpleNamespace(**keys),
            tokenizer_mode=text("--tokenizer-mode"),
        ),
        structured_outputs_config=SimpleNamespace(reasoning_parser=text("--reasoning-parser")),
        speculative_config=SimpleNamespace(method=method) if text(DRAFTS) else None,
        cache_config=SimpleNamespace(enable_prefix_caching=is_caching),
        kv_transfer_config=SimpleNamespace(kv_connector=text("--kv-transfer-config")),
        parallel_config=SimpleNamespace(
            data_parallel_size=size("data"), pipeline_parallel_size=size("pipeline")
        ),
    )

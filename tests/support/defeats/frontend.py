"""Defeats of the front end's patches."""

from devkit.server import V4_FLAGS
from devkit.stacks import RC3
from support.defeats import Defeat
from support.launching import SMALL

_STACK = "0.26.0rc1"
_SERVER = {"server": "scripted", "flags": (*SMALL, *V4_FLAGS)}
_OPENAI = "vllm/entrypoints/openai"
_GRAMMARS = "vllm/v1/structured_output/__init__.py"

_BY_PROBE = [
    # vllm reaches the method without our wrapper, as through a reference that it took early.
    Defeat(
        "chat-completions",
        _STACK,
        "vllm/renderers/online_renderer.py",
        "await self.preprocess_chat(",
        "await self.preprocess_chat.__wrapped__(",
        said="/v1/chat/completions",
        **_SERVER,
    ),
    Defeat(
        "batch-chat",
        _STACK,
        f"{_OPENAI}/chat_completion/batch_serving.py",
        "self.engine_client.generate(",
        "self.models.engine_client.generate(",
        said="a whole reply of /v1/chat/completions/batch",
        **_SERVER,
    ),
    # The router no longer runs the dependency in which we keep the client's own body.
    Defeat(
        "messages-api",
        _STACK,
        "vllm/entrypoints/anthropic/api_router.py",
        "dependencies=[Depends(validate_json_request)],",
        "",
        said="/v1/messages does not give the overlay",
        **_SERVER,
    ),
    # vllm calls its own method, and not the one that we override.
    Defeat(
        "responses-api",
        _STACK,
        f"{_OPENAI}/responses/serving.py",
        "self._make_response_output_items(",
        "OpenAIServingResponses._make_response_output_items(self, ",
        said="a whole reply of /v1/responses",
        **_SERVER,
    ),
]

_BY_EFFECT = [
    Defeat(
        "renderer",
        _STACK,
        "vllm/renderers/registry.py",
        "return RENDERER_REGISTRY.load_renderer(renderer_mode, config, tokenizer)",
        "from .deepseek_v4 import DeepseekV4Renderer as cls; return cls(config, tokenizer)",
        said="this server renders with DeepseekV4Renderer",
        **_SERVER,
    ),
    Defeat(
        "grammar-backends",
        _STACK,
        "vllm/v1/engine/core.py",
        "StructuredOutputManager(vllm_config)",
        "type('Own', (StructuredOutputManager,), {'grammar_init': lambda *_: None})(vllm_config)",
        said="Own has its own grammar_init",
        **_SERVER,
    ),
]

_BY_STATEMENT = [
    Defeat(
        "grammar-after-thinking",
        _STACK,
        _GRAMMARS,
        "if structured_req.reasoning_ended:",
        "if structured_req.reasoning_end_token_index is not None:",
        said="reasoning_ended",
    ),
    # The fix is reverted, and the method that came with it stays.
    Defeat(
        "grammar-after-thinking",
        "0.30.0rc2",
        _GRAMMARS,
        "new_token_ids[constraint_start:]",
        "new_token_ids if constraint_start == 0 else []",
        said="should_fill_bitmask",
    ),
    Defeat(
        "grammar-backends",
        _STACK,
        _GRAMMARS,
        "self.backend.compile_grammar(",
        "self.vllm_config.shared_backend.compile_grammar(",
        said="compile_grammar",
    ),
    Defeat(
        "request-errors",
        _STACK,
        f"{_OPENAI}/chat_completion/serving.py",
        "self._check_model(request)",
        "self.models.check_model(request)",
        said="_check_model",
    ),
    Defeat(
        "sampling-limits",
        _STACK,
        "vllm/v1/engine/input_processor.py",
        "self._validate_params(params, supported_tasks)",
        "params.verify(self.model_config)",
        said="_validate_params",
    ),
    Defeat(
        "thinking-budget",
        _STACK,
        "vllm/v1/engine/core.py",
        "not scheduler_output.pending_structured_output_tokens",
        "not self.scheduler.has_pending_grammars()",
        said="pending_structured_output_tokens",
    ),
    Defeat(
        "repetition-detection",
        _STACK,
        "vllm/v1/core/sched/scheduler.py",
        "check_stop(request, self.max_model_len)",
        "request.has_stopped(self.max_model_len)",
        said="check_stop",
    ),
    Defeat(
        "split-character",
        _STACK,
        "vllm/v1/engine/detokenizer.py",
        "self.stream.step(",
        "self.decode_state.step(",
        said="self.stream.step",
    ),
    Defeat(
        "derender",
        _STACK,
        "vllm/renderers/online_derenderer.py",
        "parser = self.parser(",
        "parser = ParserManager.get_parser(self.parser_names)(",
        said="self.parser",
    ),
    Defeat(
        "rust-frontend",
        _STACK,
        "vllm/envs.py",
        'os.getenv("VLLM_USE_RUST_FRONTEND", "0")',
        'os.getenv("VLLM_USE_RUST_FRONTEND", "1")',
        said="VLLM_USE_RUST_FRONTEND",
    ),
    Defeat(
        "tokenizer-mode",
        RC3,
        "vllm/tokenizers/registry.py",
        "TokenizerRegistry.load_tokenizer_cls(tokenizer_mode)",
        "resolve_obj_by_qualname(_VLLM_TOKENIZERS[tokenizer_mode])",
        said="load_tokenizer_cls",
    ),
    Defeat(
        "tool-parser",
        RC3,
        "vllm/tool_parsers/abstract_tool_parser.py",
        "module_path, class_name = cls.lazy_parsers[name]",
        "module_path, class_name, _ = cls.lazy_parsers[name]",
        said="lazy_parsers",
    ),
    Defeat(
        "reasoning-parser",
        RC3,
        "vllm/reasoning/abs_reasoning_parsers.py",
        "module_path, class_name = cls.lazy_parsers[name]",
        "module_path, class_name, _ = cls.lazy_parsers[name]",
        said="lazy_parsers",
    ),
    Defeat(
        "rank-header",
        RC3,
        "vllm/v1/engine/async_llm.py",
        "request = prompt\n",
        "request = self.rebuild(prompt)\n",
        said="request = prompt",
    ),
    # vllm drops its own entry, and ours would not be built in the way that it expects.
    Defeat(
        "added-renderer",
        _STACK,
        "vllm/renderers/registry.py",
        '"deepseek_v4": ("deepseek_v4", "DeepseekV4Renderer"),',
        "",
        said="from_config",
    ),
]

DEFEATS = [*_BY_PROBE, *_BY_EFFECT, *_BY_STATEMENT]

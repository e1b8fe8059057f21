"""Middleware that runs a patch's start-up probe again, on request. servers.py installs it."""

from starlette.responses import JSONResponse

from dsv4_patch.overlay.process import current_overlay
from dsv4_patch.patches.frontend._writer import writer_for


async def probe_on_request(request, call_next):
    if request.url.path != "/probe":
        return await call_next(request)
    overlay = current_overlay()
    patch = overlay.named(request.query_params["patch"])
    report = {"at_start": overlay.verdict(patch).reason}
    report["with"] = patch.probe.observe(request.app)
    if "also_without" in request.query_params:
        with overlay._without(patch):
            report["without"] = patch.probe.observe(request.app)
    state = request.app.state
    writer = writer_for(state.vllm_config.model_config)
    responses = getattr(state, "openai_serving_responses", None)
    report["holds"] = {
        "tokens": bool(writer and writer.tokenizer.cache.bytes),
        "responses": bool(responses and (responses.response_store or responses.msg_store)),
    }
    if "then_forget" in request.query_params:
        writer.tokenizer.cache.clear()
    return JSONResponse(report)

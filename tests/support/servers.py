"""One stack's image and servers, each started when a test first asks for it."""

import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from devkit.forking import forking
from devkit.image import Image
from devkit.models import TINY_V4, write_model
from devkit.server import PREFIX_CACHE, V4_FLAGS, ServerExited, mtp, production_flags
from devkit.soak import start_soak
from devkit.stacks import RC3, RECIPES
from dsv4_patch.overlay.lock import read_lock, write_lock
from support.launching import PATCHED, PLAIN_TEMPLATE, SMALL, SPAWN, STOCK, api

API_PATCHES = ("chat-completions", "batch-chat", "messages-api", "responses-api")
PROBE_ON_REQUEST = ("--middleware", "probing.probe_on_request")
HURRY_ON_REQUEST = ("--middleware", "hurrying.Hurry")


class Servers(ExitStack):
    def __init__(self, name, folder):
        super().__init__()
        self.name = name
        self.is_rc3 = name == RC3
        self._folder = folder
        self._failure = None
        self._running = ExitStack()

    def __exit__(self, *exception):
        self.stop_servers()
        return super().__exit__(*exception)

    def stop_servers(self):
        """Frees their memory. A test that needs one again starts it again."""
        for name in ("soak", "caching_soak", "production", "synchronous", "stock"):
            vars(self).pop(name, None)
        self._running.close()

    def since(self, vllm_minor):
        return int(RECIPES[self.name].vllm.split(".")[1]) >= vllm_minor

    def mtp(self, drafts):
        """For more than one draft token, the proposers of these releases need this block size."""
        needs_128 = self.since(20) and not self.since(23)
        return (*mtp(drafts), *(("--block-size", "128") if needs_128 else ()))

    @property
    def stock_batch_ends_at_a_quoted_tag(self):
        return RECIPES[self.name].vllm != "0.28.0"

    @cached_property
    def image(self):
        image = Image.create(self.name, self._folder / "image")
        image.install_overlay()
        (site_packages,) = image.folder.glob("lib/*/site-packages")
        for name in ("sitecustomize.py", "probing.py", "hurrying.py"):
            shutil.copy(Path(__file__).with_name(name), site_packages)
        # With no fingerprints, every server of the tests runs these probes, whatever its flags.
        lock = site_packages / "dsv4_patch/patches/lock.json"
        write_lock(lock, read_lock(lock) | {name: [] for name in API_PATCHES})
        return self.enter_context(forking(image))

    @cached_property
    def soak(self):
        return self._running.enter_context(start_soak(self.image, **PATCHED))

    @cached_property
    def caching_soak(self):
        return self._running.enter_context(start_soak(self.image, **PATCHED | PREFIX_CACHE))

    @cached_property
    def v4(self):
        return write_model(self._folder / "v4", TINY_V4)

    @cached_property
    def production(self):
        """The operators' line: async scheduling and one MTP draft. Spawning an engine is slow."""
        spawn = SPAWN if self.is_rc3 or self.name == "0.23.0" else {}
        flags = (*production_flags(self.name), "--middleware", "dsv4_twin.census.Census")
        if not self.is_rc3:
            # As with several cards. In one process, a scripted step ends too soon to overlap.
            flags += ("--distributed-executor-backend", "mp")
        if self.since(30):
            flags += ("--enable-scale-out",)
        return self._start(self.v4, flags, PATCHED | spawn)

    @cached_property
    def synchronous(self):
        """A server of a 0731 model that stores responses, and gives up to four tokens per step."""
        model = write_model(self._folder / "july", TINY_V4)
        (model / "encoding").mkdir(exist_ok=True)
        (model / "encoding/encoding_dsv4.py").write_text("REASONING_EFFORT_PROMPTS = exit(1)")
        flags = (*SMALL, *self.mtp(3), *V4_FLAGS, *(() if self.is_rc3 else _NOT_ASYNC))
        flags += (*PROBE_ON_REQUEST, *HURRY_ON_REQUEST)
        return self._start(model, flags, PATCHED | {"VLLM_ENABLE_RESPONSES_API_STORE": "1"})

    @cached_property
    def stock(self):
        """The nearest that stock comes to the production line."""
        if not self.is_rc3:
            return self._start(self.v4, (*SMALL, *self.mtp(3), *_NOT_ASYNC, *V4_FLAGS), STOCK)
        parser = ("--enable-auto-tool-choice", "--tool-call-parser", "deepseek_v32")
        model = write_model(self._folder / "templated", TINY_V4, PLAIN_TEMPLATE)
        return self._start(model, (*SMALL, *mtp(1), "--async-scheduling", *parser), STOCK)

    def _start(self, *launch):
        """Hundreds of tests share a server, and must not each wait for it to fail again."""
        if self._failure:
            raise self._failure
        try:
            server = self._running.enter_context(api(self.image, *launch))
        except ServerExited as failure:
            self._failure = failure
            raise
        if launch[-1] is not STOCK:
            server.reasoning_fields = ("reasoning", "reasoning_content")
        return server


_NOT_ASYNC = ("--no-async-scheduling",)

"""A scripted worker for clients that cannot send `vllm_xargs`.

It posts each prompt's token ids to `DSV4_TWIN_SCRIPT_URL`, and recites the text that comes back.
"""

import json
import os
import urllib.request

from dsv4_twin.scripted_worker import ScriptedWorker

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class AskingWorker(ScriptedWorker):
    def script_for(self, prompt_ids):
        url = os.environ["DSV4_TWIN_SCRIPT_URL"]
        with _DIRECT.open(url, json.dumps(list(prompt_ids)).encode()) as response:
            return response.read().decode()

    def _masks(self, grammar_output, drafts):
        """A grammar that has forced a reply off its script might never let it end."""
        recitals = self.recitals
        masks = super()._masks(grammar_output, drafts).items()
        return {
            name: mask
            for name, mask in masks
            if recitals[name].spoken <= len(recitals[name].script)
        }

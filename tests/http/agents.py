"""Servers for the APIs that agents speak, and the official clients of them."""

import contextlib
import os

import anthropic

from tests.checkpoints import TEMPLATE, build, write_reciter
from tests.driving import fetch, openai_client
from tests.text.families import FAMILIES

KEY = "key"
HI = [{"role": "user", "content": "Hi"}]
PARAMETERS = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
PARAMETERS["additionalProperties"] = False
WORDS = ["<think>", "Hmm.", "</think>", "Well.", "<tool_call>", '{"name": "f", "argum']
WORDS += ['ents": {"a"', ": 1}}", "</tool_call>"]
_CALLS = "{% for c in m.tool_calls %}{% set f = c.function %}" + FAMILIES["Hermes"].call
_SAID = "{{ m.reasoning }}{{ m.content }}" + _CALLS + "{% endfor %}"
_SETTINGS = "{% if tools %}{{ tools | tojson }}{% endif %}{{ '<think>' if enable_thinking }}"
SHOWING = _SETTINGS + "{{ reasoning_effort }}" + TEMPLATE.replace("{{ m.content }}", _SAID)


class Clients:
    """Both refuse a reply that lacks what their types demand."""

    def __init__(self, openai):
        self.url = str(openai.base_url).removesuffix("/v1/")
        self.openai, openai._strict_response_validation = openai, True
        self.anthropic = anthropic.Anthropic(
            base_url=self.url,
            api_key=KEY,
            max_retries=0,
            timeout=120,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        )

    def fetch(self, path, body=None):
        return fetch(self.url, path, body, {"x-api-key": KEY})

    def count(self, messages, **fields):
        """The tokens of a chat's prompt."""
        return self.fetch("/tokenize", {"messages": messages, **fields})[1]["count"]


@contextlib.contextmanager
def serving(bundle):
    environment = os.environ | {"DRAFTGRAPH_API_KEY": KEY}
    with openai_client(bundle.path, "--policy", "fixed:2", key=KEY, env=environment) as openai:
        clients = Clients(openai)
        with clients.anthropic:
            yield clients


def reciter(folder):
    """It thinks, says a word and calls `f`, whatever it is asked."""
    model = write_reciter(folder / "m", "".join(["\n", *WORDS, "<|end|>"]), WORDS, SHOWING)
    return build(model, folder / "b", max_context=512)

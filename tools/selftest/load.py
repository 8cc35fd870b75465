"""`engine serve` under load: many requests, many prompts, and one long prompt."""

import contextlib
import json
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphs.spec import Spec
from tools.clients import HttpClient, LineClient
from tools.load.generator import Block, Outcome, ServerTarget, run_load
from tools.load.servers import Child, serving
from tools.selftest.bundles import bundle_path, prepared
from tools.selftest.harness import Harness, Subject

TOKENS, LONG_TOKENS = 512, 32000  # in and out of each request; of the one long prompt
_WAVES = 3  # of requests, while they end all the time


def time_load(subject: Subject, harness: Harness) -> dict[str, Any]:
    """Streams over a socket, with no speculation. No two prompts share a page."""
    spec, random = prepared(harness, subject).recipe.spec, np.random.default_rng(0)
    tokens, longest = min(TOKENS, spec.max_context // 2), min(LONG_TOKENS, spec.max_context - 1)
    flags = ["--socket", "127.0.0.1:0", "--policy", "off", "--threads", harness.threads]
    with serving("tools", "serve", bundle_path(harness, subject), *flags) as server:
        run = partial(_run, server, spec, random)
        run(tokens, [2])
        full, prompts = run(tokens, [tokens] * spec.slots), run(tokens, [1] * spec.slots)
        long = run(longest, [1])
        uneven = random.integers(1, tokens // 2 + 2, size=_WAVES * spec.slots).tolist()
        with _watching_gpu() as busy:
            churn = run(max(1, tokens // 4), uneven)
    return {
        "requests": spec.slots,
        "tokens_per_s": full.useful_tokens / full.seconds,
        "prefill_tokens_per_s": tokens * spec.slots / prompts.seconds,
        "long_prompt_tokens": longest,
        "long_prompt_s": long.outcomes[0].ttft,
        "uneven_tokens_per_s": churn.useful_tokens / churn.seconds,
        "idle_share": _idle_share(busy, churn),
    }


def _run(
    server: Child, spec: Spec, random: np.random.Generator, prompt: int, answers: Sequence[int]
) -> Block:
    prompts = random.integers(spec.vocab, size=(len(answers), prompt)).tolist()
    options = {"temperature": 0, "stream": True, "ignore_eos": True}
    bodies = [
        json.dumps({"prompt_ids": own, "max_tokens": count} | options).encode()
        for own, count in zip(prompts, answers, strict=True)
    ]
    clients = [server.client(http=False) for _ in answers[: spec.slots]]
    target = ServerTarget[bytes]((partial(_ask, one) for one in clients), clock=time.monotonic)
    block = run_load(target, bodies, len(clients))
    for client in clients:
        client.close()
    assert block.useful_tokens == sum(answers)
    return block


def _ask(client: HttpClient | LineClient, body: bytes, outcome: Outcome) -> Iterator[None]:
    for reply in client.replies(body):
        assert "error" not in reply, reply
        yield
    outcome.sizes.append(reply["usage"]["completion_tokens"])


@contextlib.contextmanager
def _watching_gpu() -> Iterator[list[int]]:
    """The driver's own count, every tenth of a second, of the percentage in which a kernel ran."""
    samples: list[int] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    query = [
        "--query-gpu=utilization.gpu",
        "--format=csv,noheader,nounits",
        "--id=0",
        "-lms",
        "100",
    ]
    with subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            yield samples
        finally:
            watcher.terminate()
        samples += [int(word) for word in watcher.communicate()[0].split() if word.isdigit()]


def _idle_share(busy: list[int], block: Block) -> float | None:
    """From when the first request ended until the last one began: while every slot was wanted."""
    began = min(one.arrived for one in block.outcomes)
    first = min(one.times[-1] for one in block.outcomes) - began
    last = max(one.arrived for one in block.outcomes) - began
    # The samples end with the block. The driver's figure is an average of the half second before.
    start, end = (len(busy) - round(10 * (block.seconds - at)) for at in (first + 0.5, last))
    steady = busy[max(0, start) : max(0, end)]
    return 1 - statistics.mean(steady) / 100 if steady else None

"""Drives an OpenAI-compatible server with the benchmark's prompts, and records the same traces."""

import contextlib
import http.client
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

import msgspec

from graphs.errors import UserError
from graphs.sampling import Sampling
from tools.bench.arms import Block, Trace
from tools.bench.prompts import Prompt

KEY_VARIABLE = "DRAFTGRAPH_AGAINST_KEY"
_SILENCE_SECONDS = 600
_Reply = TypeVar("_Reply")


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


class Server:
    """One `--against`: a URL, or a name for it, `=`, and the URL."""

    def __init__(self, given: str, model: str | None) -> None:
        label, named, url = given.partition("=")
        if not named or "://" in label:
            label, url = "", given
        try:
            self._url = urlsplit(url)
            self._host, self._port = self._url.hostname or "", self._url.port
        except ValueError as error:
            raise UserError(f"--against {given}: {error}") from error
        if self._url.scheme not in ("http", "https") or not self._host:
            raise UserError(f"--against {given}: give a URL, such as http://127.0.0.1:8080")
        if self._url.username is not None:
            raise UserError(f"--against takes no password; put a key in {KEY_VARIABLE}")
        self.name = label or self._url.netloc
        self._base = self._url.path.rstrip("/").removesuffix("/v1") + "/v1"
        with self._ask("models") as response:
            served = self._decode(response.read(), _Models).data
        if not (model or served):
            self.fail("it lists no model; name one with --against-model")
        self.model = model or served[0].id

    def fail(self, problem: str) -> NoReturn:
        raise UserError(f"--against {self.name}: {problem}")

    def complete(self, prompt: Prompt, sampling: Sampling) -> Iterator[_Chunk]:
        """Sends token ids, so that no template or tokenizer of the server's changes the work."""
        body = {
            "model": self.model,
            "prompt": prompt.tokens,
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": sampling.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with self._ask("completions", body) as response:
            for line in response:
                field, _, data = line.partition(b":")
                if field == b"data" and data.strip() != b"[DONE]":
                    chunk = self._decode(data, _Chunk)
                    if chunk.error:
                        self.fail(f"it reported {str(chunk.error)[:300]!r}")
                    yield chunk

    def _decode(self, data: bytes, type: type[_Reply]) -> _Reply:
        try:
            return msgspec.json.decode(data, type=type)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.fail(f"its reply is not in OpenAI's format ({error})")

    @contextlib.contextmanager
    def _ask(self, path: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        secure = self._url.scheme == "https"
        connect = http.client.HTTPSConnection if secure else http.client.HTTPConnection
        headers, path = {"Content-Type": "application/json"}, f"{self._base}/{path}"
        if key := os.environ.get(KEY_VARIABLE, "").strip():
            headers["Authorization"] = f"Bearer {key}"
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            with contextlib.closing(
                connect(self._host, self._port, timeout=_SILENCE_SECONDS)
            ) as connection:
                connection.request(method, path, data, headers)
                response = connection.getresponse()
                if response.status != 200:
                    said = response.read(300).decode(errors="replace")
                    remedy = f"; put its key in {KEY_VARIABLE}" if response.status == 401 else ""
                    self.fail(f"{path} answered {response.status} {said!r}{remedy}")
                yield response
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            self.fail(f"the request for {path} failed ({error!r}); is the server running?")


class Rival:
    """A server at one concurrency: an arm like ours, timed from outside."""

    def __init__(self, server: Server, concurrency: int, count: Callable[[str], int]) -> None:
        self.name, self.concurrency, self.server = server.name, concurrency, server
        self.blocks: list[Block] = []
        self._count = count

    def run(
        self,
        work: Sequence[tuple[Prompt, Sampling]],
        *,
        clock: Callable[[], float] = time.perf_counter,
    ) -> Block:
        started, pool = clock(), ThreadPoolExecutor(self.concurrency)
        try:
            traces = list(
                pool.map(lambda request: self._trace(request[0], request[1], clock), work)
            )
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.blocks.append(Block(traces, clock() - started))
        return self.blocks[-1]

    def _trace(self, prompt: Prompt, sampling: Sampling, clock: Callable[[], float]) -> Trace:
        trace, total, ended = Trace(prompt, clock()), None, False
        texts: list[str] = []
        for chunk in self.server.complete(prompt, sampling):
            total = chunk.usage.completion_tokens if chunk.usage else total
            for choice in chunk.choices:
                ended |= choice.finish_reason is not None
                # An end token has no text, and arrives as the reason alone.
                if choice.text or choice.finish_reason == "stop" or (ended and not texts):
                    trace.times.append(clock())
                    texts.append(choice.text or "")
        if not ended:
            self.server.fail("its answer broke off, or was not a stream")
        # A stream says only how many tokens it had in all. Of its chunks, the figures need the size
        # of the first alone, which our tokenizer gives; the others share the rest.
        sizes = [max(1, self._count(text)) for text in texts]
        total, later = sum(sizes) if total is None else total, len(sizes) - 1
        first = min(sizes[0], total) if later else total
        trace.sizes = [first, *((total - first + index) // later for index in range(later))]
        return trace

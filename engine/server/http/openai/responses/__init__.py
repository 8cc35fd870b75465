"""OpenAI's Responses API."""

import time
from collections.abc import Callable
from typing import TypeVar

from engine.server.access import Role
from engine.server.generation import Generator
from engine.server.http.calls import JSON, Call, Endpoint, Reply, json_reply, read_body
from engine.server.http.fields import renaming
from engine.server.http.openai.responses.bodies import OUR_NAMES, count_tokens, read_request
from engine.server.http.openai.responses.events import ResponseShape
from engine.server.http.openai.responses.store import Needs, Recalled, Store
from engine.server.http.responder import Responder
from engine.text.errors import RequestError
from engine.text.jobs import Jobs

_Result = TypeVar("_Result")


def routes(generator: Generator) -> dict[str, Endpoint]:
    store, run = Store(), generator.reader.run

    async def read(work: Callable[[Jobs, bytes, Recalled], _Result], body: bytes) -> _Result:
        """Only a worker looks into a body, so one that names stored responses is read twice."""
        try:
            return await run(len(body), work, body, {})
        except Needs as needs:
            recalled, size = store.recall(needs, len(body))
            return await run(size, work, body, recalled)

    async def create(http: Call, role: Role) -> None:
        body, arrived = await read_body(http), time.monotonic()
        job, options = await read(read_request, body)
        shape = ResponseShape(generator, options, store)
        with renaming(OUR_NAMES):
            await Responder(generator, shape).run(http, [job], arrived)

    async def count(http: Call, role: Role) -> Reply:
        tokens = await read(count_tokens, await read_body(http))
        return json_reply({"object": "response.input_tokens", "input_tokens": tokens})

    async def stored(http: Call, role: Role) -> Reply:
        id, _, part = http.path.removeprefix("/v1/responses/").rstrip("/").partition("/")
        if part:  # or the client would be told that its response is gone
            raise RequestError("not_found", f"a response's `{part[:40]}` is not supported")
        if http.method != "DELETE":
            return Reply(store.get(id).response, JSON)
        store.delete(id)
        return json_reply({"id": id, "object": "response.deleted", "deleted": True})

    return {
        "/v1/responses": Endpoint("POST", create),
        "/v1/responses/input_tokens": Endpoint("POST", count),
        "/v1/responses/": Endpoint("GET, DELETE", stored),
    }

"""Anthropic's Messages API."""

import time

from engine.server.access import Role
from engine.server.generation import Generator
from engine.server.http.anthropic.bodies import OUR_NAMES, count_tokens, read_request
from engine.server.http.anthropic.errors import error_reply
from engine.server.http.anthropic.messages import MessageShape
from engine.server.http.calls import Call, Endpoint, Reply, json_reply, read_body
from engine.server.http.fields import renaming
from engine.server.http.responder import Responder


def routes(generator: Generator) -> dict[str, Endpoint]:
    async def create(http: Call, role: Role) -> None:
        body, arrived = await read_body(http), time.monotonic()
        job, options = await generator.reader.run(len(body), read_request, body)
        shape = MessageShape(generator.model_name, options)
        with renaming(OUR_NAMES):
            await Responder(generator, shape).run(http, [job], arrived)

    async def count(http: Call, role: Role) -> Reply:
        body = await read_body(http)
        return json_reply(
            {"input_tokens": await generator.reader.run(len(body), count_tokens, body)}
        )

    return {
        "/v1/messages": Endpoint("POST", create, error_reply=error_reply),
        "/v1/messages/count_tokens": Endpoint("POST", count, error_reply=error_reply),
    }

"""Our own API: the orders of `engine ctl`, and the dashboard."""

from typing import cast

from engine.release.deployment import Deployment
from engine.release.orders import Order, execute
from engine.server.access import Role
from engine.server.generation import Generator
from engine.server.http import dashboard
from engine.server.http.calls import Call, Endpoint, Reply, convert, json_reply, read_fields
from engine.text.errors import invalid


def routes(generator: Generator) -> dict[str, Endpoint]:
    deployment = cast(Deployment, generator.core)

    async def control(http: Call, role: Role) -> Reply:
        # A browser lets no other site's page send this type, even one on this machine.
        if not http.headers.get("Content-Type", "").lower().startswith("application/json"):
            raise invalid("this route needs `Content-Type: application/json`")
        order = convert(await read_fields(http), cast(type[Order], Order))
        return json_reply(await execute(deployment, order, role == Role.OPERATOR))

    return {"/control": Endpoint("POST", control)} | dashboard.routes(generator, deployment)

"""Our own front and routes, as a Serve deployment. It knows text, and holds what a resume needs."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from engine.replicas.handles import Replicas
from engine.replicas.settings import Settings, open_same
from engine.server.access import API_KEY, Keys, read_key
from engine.server.generation import Generator
from engine.server.http.gateway import Gateway
from engine.server.http.router import Router
from engine.server.log import Log, Logging
from engine.server.request_log import RequestLog
from engine.text.errors import invalid
from graphs.errors import warn


class Ingress:
    # Serve awaits a constructor, on the loop that will run the requests.
    async def __init__(  # type: ignore[misc]
        self, settings: Settings, bundle_id: str, replicas: DeploymentHandle[Any]
    ) -> None:
        bundle, file = open_same(settings, bundle_id), settings.api_key_file
        keys = Keys(read_key(API_KEY, None if file is None else Path(file)))
        if not keys.api:
            warn("whoever can reach Serve's address can use the model; set `api_key_file`")
        generator = Generator(bundle, Replicas(replicas), settings.served_model_name)
        generator.reader.warm()
        generator.metrics.set_info(bundle, model=generator.model_name, policy=settings.policy)
        logging = Logging(settings.log_format, settings.log_level, settings.log_prompts)
        log = RequestLog(generator, Log(logging))
        self._summarizing = asyncio.create_task(log.summarize())
        self._answer = _Answer(Gateway(Router(generator, keys, origins=settings.cors_origins), log))

    async def __call__(self, request: Request) -> Response:
        return self._answer


class _Answer(Response):
    """Serve runs a response as an ASGI application, and cancels it when its client goes."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__()
        self._gateway = gateway

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_once(message: Message) -> None:
            """Serve's proxy gives the request an id, and adds that header to the reply itself."""
            if headers := message.get("headers"):
                message["headers"] = [one for one in headers if one[0] != b"x-request-id"]
            await send(message)

        client = scope["client"][0] if scope.get("client") else None
        if reply := await self._gateway.answer(_AsgiCall(scope, receive, send_once), client):
            await Response(reply.body, reply.status, reply.headers)(scope, receive, send_once)
        else:
            await send({"type": "http.response.body"})


class _AsgiCall:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        request = Request(scope, receive)
        self.headers: Mapping[str, str] = request.headers
        self._body, self._send = request.stream(), send

    async def read(self) -> bytes:
        try:
            return await anext(self._body, b"")
        except ClientDisconnect:
            raise invalid("the body cannot be read: the connection was closed") from None

    async def begin(self, headers: Mapping[str, str]) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})

    async def write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

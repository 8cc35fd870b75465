"""Finds a call's route among those of the APIs, and checks who may use it."""

from collections.abc import Callable, Iterable

from engine.server.access import API_KEY, Keys, Role
from engine.server.generation import Generator
from engine.server.http import anthropic, openai, vllm
from engine.server.http.calls import JSON, Call, Endpoint, Reply, error_reply
from engine.server.http.cors import Origins, is_local
from engine.server.http.openai import responses
from engine.text.errors import RequestError

# An API gives its routes by path. A path that ends with a slash stands for all below it.
Api = Callable[[Generator], dict[str, Endpoint]]
APIS: tuple[Api, ...] = (openai.routes, responses.routes, anthropic.routes, vllm.routes)
_KEY_HEADERS = "`Authorization: Bearer KEY`, or `x-api-key: KEY`"


class Router:
    def __init__(
        self,
        generator: Generator,
        keys: Keys,
        private: bool = False,
        apis: Iterable[Api] = APIS,
        origins: Iterable[str] = (),
    ) -> None:
        """`private` says that only this machine can reach the routes."""
        self.generator, self.origins = generator, Origins(origins)
        self._keys, self._private = keys, private
        self._routes = {path: route for api in apis for path, route in api(generator).items()}

    async def answer(self, http: Call) -> Reply | None:
        """None if the reply was written to `http`."""
        route = self.find(http.path.rstrip("/"))
        try:
            return await self._dispatch(http, route)
        except RequestError as error:
            if not (route and route.polled):
                self.generator.refused(error)
            reply = (route.error_reply if route else error_reply)(error)
            if error.code == "unauthorized":
                return reply._replace(headers=JSON | {"WWW-Authenticate": "Bearer"})
            return reply

    def find(self, path: str) -> Endpoint | None:
        routes = self._routes
        below = (routes[at] for at in routes if at.endswith("/") and path.startswith(at))
        return routes.get(path) or next(below, None)

    async def _dispatch(self, http: Call, route: Endpoint | None) -> Reply | None:
        role = Role.NONE if route and route.public else self._authorize(http)
        if route is None:
            paths = ", ".join(at for at in self._routes if at and not at.endswith("/"))
            raise RequestError("not_found", f"no such route; we have {paths}")
        if http.method.replace("HEAD", "GET") not in route.method.split(", "):
            raise RequestError("method_not_allowed", f"this route takes {route.method}")
        return await route.handle(http, role)

    def _authorize(self, http: Call) -> Role:
        guest = self.origins.is_guest(http.headers)
        if not (self._keys.api or guest or is_local(http.headers.get("Origin", "//localhost"))):
            # With no key, any page that the user visits could make the browser use the model.
            message = f"web pages are served only with --cors-origin, or once {API_KEY} is set"
            raise RequestError("forbidden", message)
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        shown = self._keys.role_of(key.strip()) if scheme.lower() == "bearer" else Role.NONE
        shown = max(shown, self._keys.role_of(http.headers.get("X-Api-Key", "").strip()))
        if not (role := max(shown, self._keys.anonymous_role(self._private and not guest))):
            raise RequestError("unauthorized", f"send the API key: {_KEY_HEADERS}")
        return role

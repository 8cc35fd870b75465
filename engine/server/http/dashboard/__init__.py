"""The dashboard's routes: one page, and the overview that it asks for each second."""

import base64
import hashlib
from pathlib import Path

from engine.release.deployment import Deployment
from engine.server.access import Role
from engine.server.generation import Generator
from engine.server.http.calls import JSON, Call, Endpoint, Reply, json_reply
from engine.server.http.dashboard.overview import overview
from engine.text.errors import invalid

SINCE = "X-History-Since"  # the time of the last point that the page has


def routes(generator: Generator, deployment: Deployment) -> dict[str, Endpoint]:
    built = _page()

    async def root(http: Call, role: Role) -> Reply:
        # Relative, so that it holds under a proxy's prefix.
        return Reply(
            b"See /dashboard\n", {"Location": "dashboard", "Content-Type": "text/plain"}, 302
        )

    async def page(http: Call, role: Role) -> Reply:
        return built  # it holds no data, and asks for the key

    async def data(http: Call, role: Role) -> Reply:
        try:
            since = float(http.headers.get(SINCE, 0))
        except ValueError:
            raise invalid(f"{SINCE} must be a number of seconds since 1970") from None
        reply = json_reply(overview(generator, deployment, since))
        return reply._replace(headers=JSON | {"Cache-Control": "no-store"})

    return {
        "": Endpoint("GET", root, public=True),
        "/dashboard": Endpoint("GET", page, public=True),
        "/dashboard/data": Endpoint("GET", data, polled=True),
    }


def _page() -> Reply:
    """One page, which may run its own script and talk to its own server, and no more."""

    def read(*names: str) -> bytes:
        return b"".join(Path(__file__).with_name(name).read_bytes() for name in names)

    script = read("elements.js", "charts.js", "sections.js", "page.js")
    digest = base64.b64encode(hashlib.sha256(script).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    html = read("page.html").replace(b"<style>", b"<style>" + read("page.css"))
    headers = {"Content-Type": "text/html; charset=utf-8", "Content-Security-Policy": policy}
    return Reply(html + b"<script>" + script + b"</script>\n", headers)

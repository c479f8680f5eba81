"""The dashboard's server. It only reads, and only for whoever has its token."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Callable, Mapping

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tidegate.engine.selection import Selection
from tidegate.observe import metrics
from tidegate.observe.page_file import page_file
from tidegate.observe.sampler import Sampler

_REFUSAL = "This needs the token. Open the address that `tidegate dashboard` printed."


def application(sampler: Sampler, token: str) -> Starlette:
    page, policy = page_file()
    headers = {
        "Cache-Control": "no-store",
        "Content-Security-Policy": f"{policy}; frame-ancestors 'none'",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }

    def route(path: str, media_type: str, body: Callable[[Mapping[str, str]], bytes]) -> Route:
        def answer(request: Request) -> Response:
            bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
            given = request.query_params.get("token") or bearer
            if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
                return Response(
                    _REFUSAL, 401, headers | {"WWW-Authenticate": "Bearer"}, "text/plain"
                )
            return Response(body(request.query_params), 200, headers, media_type)

        return Route(path, answer)

    def find(query: Mapping[str, str]) -> bytes:
        state, name, an_id = (query.get(key) or None for key in ("state", "name", "id"))
        return sampler.find(query.get("cluster"), Selection(state, name, an_id, "brief" in query))

    def expose(query: Mapping[str, str]) -> bytes:
        key = query.get("cluster")
        return metrics.exposition(sampler.latest(key), sampler.recorded(key))

    routes = [
        route("/", "text/html", lambda _: page),
        route("/page.json", "application/json", lambda query: sampler.page(query.get("cluster"))),
        route("/find.json", "application/json", find),
        route("/metrics", "text/plain; version=0.0.4", expose),
    ]
    # Another site's script could reach us through a name of its own that leads to loopback.
    only_ours = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[only_ours])


def serve(listener: socket.socket, sampler: Sampler, token: str) -> None:
    config = uvicorn.Config(
        application(sampler, token), log_level="error", access_log=False, ws="none"
    )
    uvicorn.Server(config).run([listener])

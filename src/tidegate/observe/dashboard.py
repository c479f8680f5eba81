"""The dashboard's server. It only reads, and only for whoever has its token."""

from __future__ import annotations

import base64
import hashlib
import secrets
import socket
from collections.abc import Callable
from importlib import resources

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tidegate.observe import metrics
from tidegate.observe.sampler import Sampler

_REFUSAL = "This needs the token. Open the address that `tidegate dashboard` printed."


def _page() -> tuple[bytes, str]:
    """Return the page as one file, and a policy under which nothing else loads or runs."""
    folder = resources.files(__package__) / "page"
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    script = (folder / "charts.js").read_text("utf-8") + script
    html = (folder / "page.html").read_text("utf-8")
    html = html.replace("/* style */", style).replace("/* script */", script)
    style_hash, script_hash = (
        f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
        for text in (style, script)
    )
    return html.encode(), (
        f"default-src 'none'; style-src {style_hash}; script-src {script_hash}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    )


def application(sampler: Sampler, token: str) -> Starlette:
    page, policy = _page()
    headers = {
        "Cache-Control": "no-store",
        "Content-Security-Policy": policy,
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
    }

    def route(path: str, media_type: str, body: Callable[[], bytes]) -> Route:
        def answer(request: Request) -> Response:
            bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
            given = request.query_params.get("token") or bearer
            if not secrets.compare_digest(given.encode(errors="replace"), token.encode()):
                return Response(
                    _REFUSAL, 401, headers | {"WWW-Authenticate": "Bearer"}, "text/plain"
                )
            return Response(body(), 200, headers, media_type)

        return Route(path, answer)

    routes = [
        route("/", "text/html", lambda: page),
        route("/page.json", "application/json", sampler.page),
        route(
            "/metrics",
            "text/plain; version=0.0.4",
            lambda: metrics.exposition(sampler.latest(), sampler.recorded()),
        ),
    ]
    # Another site's script could reach us through a name of its own that leads to loopback.
    only_ours = Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    return Starlette(routes=routes, middleware=[only_ours])


def serve(listener: socket.socket, sampler: Sampler, token: str) -> None:
    config = uvicorn.Config(
        application(sampler, token), log_level="error", access_log=False, ws="none"
    )
    uvicorn.Server(config).run([listener])

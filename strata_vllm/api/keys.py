"""With an API key, every route but health and metrics needs it. vLLM guards only a few prefixes."""

import secrets

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from strata_vllm.api import errors
from strata_vllm.api.exposure import given_keys

OPEN_ROUTES = ("/health", "/metrics")
_MESSAGE = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keys = given_keys(scope["app"].state.args)
        if scope["type"] == "lifespan" or not keys or _is_open(scope):
            await self._app(scope, receive, send)
        elif key := _presented_key(Headers(scope=scope), keys):
            # vLLM's own check comes next, and reads only this header.
            others = [header for header in scope["headers"] if header[0] != b"authorization"]
            scope["headers"] = [*others, (b"authorization", b"Bearer " + key)]
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await JSONResponse(_refusal(scope), 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    headers = Headers(scope=scope)
    # A browser's preflight never has credentials, and the CORS layer answers it before any route.
    is_preflight = (
        scope.get("method") == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers
    )
    return is_preflight or get_route_path(scope).removesuffix("/") in OPEN_ROUTES


def _presented_key(headers: Headers, keys: list[str]) -> bytes | None:
    """Either header will do: some clients send both, with a placeholder in one."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    for text in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
        presented = text.encode("latin-1")
        if any(secrets.compare_digest(presented, key.encode()) for key in keys):
            return presented
    return None


def _refusal(scope: Scope) -> errors.Json:
    if get_route_path(scope).startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope):
        return errors.anthropic_error("authentication_error", _MESSAGE)
    return errors.openai_error("invalid_api_key", _MESSAGE)

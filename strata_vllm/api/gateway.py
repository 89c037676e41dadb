"""Stands before the three chat routes. It maps a request to what vLLM takes, and a reply to what clients expect."""

import asyncio
import time

from starlette._utils import get_route_path
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from strata_vllm.api.dialects.chat import Chat
from strata_vllm.api.dialects.dialect import Dialect, Limits
from strata_vllm.api.dialects.messages import Messages
from strata_vllm.api.dialects.responses import Responses
from strata_vllm.pictures.processor import settings_of

KEEP_ALIVE_SECONDS = 15.0  # agents give up on a stream that is silent for five minutes, and proxies after one
_ROUTES: dict[str, type[Dialect]] = {
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": Messages,
}


class Gateway:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = _ROUTES.get(get_route_path(scope)) if scope.get("method") == "POST" else None
        if kind is None:
            return await self._app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        config = scope["app"].state.vllm_config
        reasons, sees = getattr(config.reasoning_config, "enabled", False), bool(settings_of(config.model_config))
        dialect = kind(Limits(config.model_config.max_model_len, reasons, sees))
        body = dialect.map_body(body)
        MutableHeaders(scope=scope)["content-length"] = str(len(body))
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        reply = _Reply(dialect, scope, receive, send)
        try:
            await self._app(scope, replay, reply.send)
        finally:
            reply.stop_keeping_alive()


class _Reply:
    """vLLM sends a JSON reply in one piece, and a stream in whole events."""

    def __init__(self, dialect: Dialect, scope: Scope, receive: Receive, send: Send) -> None:
        self._dialect, self._scope, self._receive, self._send = dialect, scope, receive, send
        self._start: Message = {}
        self._keeper: asyncio.Task[None] | None = None
        self._last_sent = time.monotonic()

    async def send(self, message: Message) -> None:
        self._last_sent = time.monotonic()
        if message["type"] == "http.response.start":
            self._start = message
            if MutableHeaders(scope=message).get("content-type", "").startswith("text/event-stream"):
                await self._send(message)
                self._keeper = asyncio.create_task(self._keep_alive())
        elif self._keeper:
            if not message.get("more_body"):
                self.stop_keeping_alive()
            await self._send({**message, "body": self._dialect.map_events(message.get("body", b""))})
        elif mapped := self._dialect.map_reply(self._start["status"], message.get("body", b"")):
            for name, value in MutableHeaders(scope=self._start).items():
                mapped.headers.setdefault(name, value)
            await mapped(self._scope, self._receive, self._send)
        else:
            await self._send(self._start)
            await self._send(message)

    def stop_keeping_alive(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    async def _keep_alive(self) -> None:
        """A stream is silent while a long prompt is read, and while a tool call is written."""
        while True:
            await asyncio.sleep(self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
            if time.monotonic() - self._last_sent >= KEEP_ALIVE_SECONDS:
                await self.send({"type": "http.response.body", "body": self._dialect.KEEP_ALIVE, "more_body": True})

"""Stream a reply's tool calls whole, at its end, as the parser of unstreamed replies reads them.

vLLM's parsers read a stream with other code than a whole reply, and cannot take back what they have sent. The two then
differ in a call's name, arguments or number. Text and reasoning before the first call are streamed as they come.
"""

from dataclasses import dataclass, field
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaFunctionCall, DeltaMessage, DeltaToolCall
from vllm.parser.abstract_parser import DelegatingParser
from vllm.renderers.chat_utils import make_tool_call_id

from strata_patches.replace import replace


@dataclass
class _Stream:
    texts: list[str] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    sent_content: list[str] = field(default_factory=list)
    is_held: bool = False


def apply(parser: type = DelegatingParser) -> None:
    @replace(parser, "parse_delta", expects=("delta_text", "delta_token_ids", "request", "finished"))
    def parse_delta(
        stock: Any, self: Any, delta_text: str, delta_token_ids: list[int], request: Any, *args: Any, **kwargs: Any
    ) -> DeltaMessage | None:
        if self.tool_parser is None or not request.tools or request.tool_choice == "none":
            return stock(self, delta_text, delta_token_ids, request, *args, **kwargs)
        stream = vars(self).setdefault("strata_stream", _Stream())
        stream.texts.append(delta_text)
        stream.token_ids += delta_token_ids
        delta = None if stream.is_held else stock(self, delta_text, delta_token_ids, request, *args, **kwargs)
        if delta and delta.tool_calls:
            stream.is_held = True  # and this piece's text too, which may come from either side of the call
            delta = DeltaMessage(reasoning=delta.reasoning) if delta.reasoning else None
        if delta and delta.content:
            stream.sent_content.append(delta.content)
        return _finish(self, stream, request, delta) if kwargs["finished"] else delta


def _finish(parser: Any, stream: _Stream, request: Any, delta: DeltaMessage | None) -> DeltaMessage | None:
    _, content, calls = parser.parse("".join(stream.texts), request, True, stream.token_ids)
    delta = delta or DeltaMessage()
    # Parsers differ in the white space that they keep around the text.
    sent, content = "".join(stream.sent_content).lstrip(), content or ""
    if sent:
        content = content.lstrip()
    if content.startswith(sent) and (rest := content.removeprefix(sent)):
        delta.content = (delta.content or "") + rest
    if calls:
        delta.tool_calls = [
            DeltaToolCall(
                index=index,
                id=call.id or make_tool_call_id(),
                type="function",
                function=DeltaFunctionCall(name=call.name, arguments=call.arguments),
            )
            for index, call in enumerate(calls)
        ]
    return delta

"""The bodies of chat requests. Each is mapped to JSON, or handed on as it came."""

import json

from strata_vllm.api.dialects.chat import Chat
from strata_vllm.api.dialects.dialect import Limits
from strata_vllm.api.dialects.messages import Messages
from strata_vllm.api.dialects.responses import Responses


def read(data, folder):
    for dialect in (Chat, Messages, Responses):
        mapped = dialect(Limits(context=100, reasons=True, sees=len(data) % 2 == 0)).map_body(data)
        assert mapped == data or isinstance(json.loads(mapped), dict)


def seeds():
    from tests.serving.test_agents import SHAPES

    return [json.dumps({"messages": [], "input": ""} | body).encode() for _, body in SHAPES.values()]

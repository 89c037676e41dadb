"""A chat template words its own errors, and vLLM logs them as they are. So a model's file could drive the terminal."""

import logging

MAX_CHARACTERS = 500
_LOGGERS = ("vllm.renderers.hf", "vllm.renderers.base")


def escape_template_errors() -> None:
    for name in _LOGGERS:
        logging.getLogger(name).addFilter(_escape)


def _escape(record: logging.LogRecord) -> bool:
    text = record.getMessage()
    if record.exc_info:  # its traceback would quote the template
        text, record.exc_info = f"{text}: {record.exc_info[1]!r}", None
    record.msg = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[:MAX_CHARACTERS])
    record.args = ()
    return True

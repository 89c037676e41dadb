"""Check an idle server of granite-3.1-1b-a400m-instruct with the `openai` and `anthropic` packages.

Start it with `--api-key KEY`.
"""

import argparse
import time
from collections.abc import Callable

import openai

from benchmarks.clients import anthropic_api, openai_api
from benchmarks.clients.common import Target

CHECKS: dict[str, Callable[[Target], None]] = {
    **{f"openai.{check.__name__}": check for check in openai_api.CHECKS},
    **{f"anthropic.{check.__name__}": check for check in anthropic_api.CHECKS},
}


def passes(name: str, target: Target) -> bool:
    start, failure = time.monotonic(), ""
    try:
        CHECKS[name](target)
    except Exception as error:  # a reply of the wrong shape can raise anything
        failure = f"FAILED: {type(error).__name__}: {error}"
    print(f"{name:34}{time.monotonic() - start:7.1f} s  {failure or 'ok'}", flush=True)
    return not failure


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--api-key", required=True, metavar="KEY", help="the server's")
    parser.add_argument("--only", nargs="+", choices=CHECKS, metavar="CHECK", help="such as openai.logprobs")
    args = parser.parse_args()
    url = args.url.rstrip("/").removesuffix("/v1")
    try:
        model = openai_api.connect(url, args.api_key).models.list().data[0].id
    except openai.APIError as error:
        raise SystemExit(f"error: {url} does not list its models: {error} Check --url and --api-key.") from None
    results = [passes(name, Target(url, model, args.api_key)) for name in args.only or CHECKS]
    print(f"{sum(results)} of {len(results)} checks passed.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    raise SystemExit(main())

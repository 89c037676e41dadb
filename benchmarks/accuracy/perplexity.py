"""Perplexity of a text file on a running server, by llama-perplexity's method, so that the figures compare.

The text is tokenized once and cut into chunks of --context tokens. Each chunk is a prompt of its own, and only
its second half is scored. The text should not spell special tokens: vLLM parses them and llama-perplexity does not.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.endpoint import Endpoint, EndpointError

MOST_CHARACTERS = 10  # a token, on average; a server tokenizes no more than its context


def read_text(path: Path) -> str:
    """As llama.cpp reads it: line ends kept as they are, less one last newline."""
    return path.read_bytes().decode().removesuffix("\n")


def cut_chunks(tokens: Sequence[int], context: int, bos: int | None) -> list[list[int]]:
    """Whole chunks only. If the model starts texts with BOS, it takes the place of each chunk's first token."""
    if len(tokens) < 2 * context:
        raise ValueError(f"the text has {len(tokens)} tokens, and a context of {context} needs {2 * context}")
    starts = range(0, len(tokens) - context + 1, context)
    return [[tokens[start] if bos is None else bos, *tokens[start + 1 : start + context]] for start in starts]


def score_chunks(endpoint: Endpoint, text: str, context: int, chunks: int | None = None) -> Iterator[list[float]]:
    """The negative logprobs of the scored tokens, chunk by chunk."""
    added = endpoint.tokenize("")
    for chunk in cut_chunks(
        endpoint.tokenize(text[: chunks * context * MOST_CHARACTERS] if chunks else text),
        context,
        added[0] if added else None,
    )[:chunks]:
        yield score_prompt(endpoint, chunk)


def score_prompt(endpoint: Endpoint, chunk: list[int]) -> list[float]:
    logprobs = endpoint.complete(chunk, 1, prompt_logprobs=0).prompt_logprobs
    # The first logits that count are those at the middle, and they predict the token after it.
    return [-logprobs[position][chunk[position]] for position in range(len(chunk) // 2 + 1, len(chunk))]


def score_in_decode(endpoint: Endpoint, chunk: list[int]) -> list[float]:
    """The same tokens, each from a decode step. The server needs the scheduler of `forced_reply`."""
    prompt, reply = chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]
    forced = endpoint.complete(prompt, len(reply), logprobs=0, vllm_xargs={"reply": reply})
    if forced.tokens != reply:
        raise ValueError("the server did not give the reply that it was told to")
    return [-logprobs[token] for logprobs, token in zip(forced.logprobs, reply, strict=True)][1:]


def perplexity(losses: Sequence[float]) -> tuple[float, float]:
    """The estimate and its standard error."""
    estimate = math.exp(statistics.fmean(losses))
    return estimate, estimate * statistics.stdev(losses) / math.sqrt(len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, metavar="FILE")
    parser.add_argument("--url", required=True, help="such as http://127.0.0.1:8000")
    parser.add_argument("--context", type=int, default=512, help="tokens in a chunk; default: %(default)s")
    parser.add_argument("--chunks", type=int, help="score only so many; default: all")
    args = parser.parse_args()
    if args.context < 8 or (args.chunks is not None and args.chunks < 1):
        parser.error("the least values are --context 8 and --chunks 1")
    losses: list[float] = []
    try:
        with Endpoint(args.url) as endpoint:
            for number, scored in enumerate(score_chunks(endpoint, read_text(args.text), args.context, args.chunks), 1):
                losses += scored
                print(f"[{number}] {perplexity(losses)[0]:.4f}", flush=True)
    except (EndpointError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    estimate, error_of_estimate = perplexity(losses)
    print(f"Perplexity over {len(losses)} tokens: {estimate:.4f} +/- {error_of_estimate:.5f}")


if __name__ == "__main__":
    main()

"""Write a synthetic Qwen3.8-Flash-Next GGUF for benchmarks.

Greedy decoding "walks": token t gives t + 1, by about 10 nats. The embeddings give the walk skewed and local
expert routing, and the MTP block drafts the right token with a set chance. All other weights are random.
A pack shows speed, memory use and cache behaviour. It walks even with wrong experts: see logprob_check.
"""

import argparse
from dataclasses import fields
from pathlib import Path

from benchmarks.pack.routing import print_stats
from benchmarks.pack.spec import PACKS, TOP_K, PackSpec
from benchmarks.pack.writer import write_pack


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, nargs="?", metavar="OUT.gguf")
    parser.add_argument("--pack", choices=PACKS, default=PackSpec.pack)
    for name in ("layers", "experts", "vocab", "seed"):
        parser.add_argument(f"--{name}", type=int, default=getattr(PackSpec, name), help="default: %(default)s")
    parser.add_argument("--acceptance", type=float, default=PackSpec.acceptance, help="chance of a right draft")
    parser.add_argument("--mtp", choices=("inline", "separate", "none"), default=PackSpec.mtp)
    parser.add_argument("--ple-rows", type=int, default=PackSpec.ple_rows, help="the real table: 320000000")
    parser.add_argument("--zero-experts", type=int, metavar="LAYER", help="write this layer's routed experts as zeros")
    parser.add_argument("--header-only", action="store_true", help="a sparse file with no weights, for planning")
    parser.add_argument("--stats", action="store_true", help="print routing figures, write nothing")
    args = parser.parse_args()
    spec = PackSpec(**{field.name: getattr(args, field.name) for field in fields(PackSpec)})
    if spec.layers < 4 or spec.experts < TOP_K or spec.ple_rows < 1024 or spec.seed < 0:
        parser.error("the least values are --layers 4, --experts 10, --ple-rows 1024 and --seed 0")
    if spec.vocab not in range(1024, 262145, 128) or not 0 <= spec.acceptance <= 1:
        parser.error("--vocab is a multiple of 128 from 1024 to 262144, and --acceptance is from 0 to 1")
    if spec.zero_experts not in (None, *range(spec.layers)):
        parser.error(f"--zero-experts is a layer from 0 to {spec.layers - 1}")
    if args.stats:
        print_stats(spec)
    elif not args.out or args.out.is_dir() or not args.out.parent.is_dir():
        parser.error("give OUT.gguf, a file in an existing folder")
    else:
        write_pack(args.out, spec, args.header_only)


if __name__ == "__main__":
    main()

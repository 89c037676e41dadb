"""The parsers. Each input also goes to the code that relies on what was parsed."""

import functools
import io
import json
import os
import tempfile
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from benchmarks.planning.sample_rigs import RIGS, named_rig
from strata_placement import catalog, measurements, stability
from strata_placement.cost.corrections import Corrections
from strata_placement.cost.tables import Tables
from strata_placement.errors import PlanError
from strata_placement.options import PlanOptions
from strata_placement.planner import make_cluster_plan, make_plan
from strata_placement.problem import Problem
from strata_placement.report.table import format_plan
from strata_placement.rig import Cluster, Rig
from strata_placement.rig_file import format_rig, parse_rig, read_rig
from strata_placement.saved_plan import read_saved_plan
from strata_placement.sizes import LARGEST, parse_size
from strata_vllm.cli.commands import cache
from strata_vllm.conversations.entries import DESCRIPTION, FOLDER, Damaged, Entries, Span
from strata_vllm.errors import StrataError
from strata_vllm.experts.profile import Profile, write_profile
from strata_vllm.launch import config_file
from strata_vllm.launch.finding.draft import with_draft
from strata_vllm.launch.hooks import add_flags
from strata_vllm.launch.settings import Limits, Settings
from strata_vllm.models.common.checkpoint import describe_gguf
from strata_vllm.models.common.gguf_model import open_gguf
from tests.fuzz import headers, overrides, pictures, quantized, requests
from tests.support.planning import alone, flash_next, parse_options

GEOMETRY, SPAN, PAYLOAD = (3, 5), Span(16, b"key"), b"pay"
PAIR = named_rig("equal-pair")


class Target(NamedTuple):
    read: Callable[[bytes, Path], object]  # given an input and a scratch folder
    seeds: Callable[[], Iterable[bytes]]
    refusal: type[Exception] | tuple[type[Exception], ...]


def written(folder, data):
    (folder / "input").write_bytes(data)
    return folder / "input"


def read_gguf(data, folder):
    path = written(folder, data)
    if len(data) % 16:  # most files hold their tensors, and some are cut short
        os.truncate(path, 1 << 30)
    model = open_gguf(path)
    checkpoint = with_draft(describe_gguf(model), "auto")
    with tempfile.TemporaryDirectory(dir=folder) as state:
        files = model.write_model_folder(Path(state))
        AutoConfig.from_pretrained(files)
        GenerationConfig.from_pretrained(files)
        tokenizer = AutoTokenizer.from_pretrained(files)
    assert max(tokenizer.get_vocab().values()) < model.config["vocab_size"], "a token has no row in the embedding"
    tokenizer.decode(tokenizer.encode("Some text, 12."))
    format_plan(make_plan(checkpoint.spec, alone(PAIR, 0), PlanOptions()))


def read_profile(data, folder):
    ranking = Profile(folder / "none", GEOMETRY, given=written(folder, data)).ranking
    assert sorted(ranking) == list(range(GEOMETRY[0] * GEOMETRY[1]))


def profile_seeds():
    with tempfile.TemporaryDirectory() as folder:
        write_profile(Path(folder, "seed"), GEOMETRY, np.array([7, 1, 14, 0]))
        return [Path(folder, "seed").read_bytes()]


def read_rig_file(data, folder):
    rig = read_rig(written(folder, data))
    assert parse_rig(format_rig(rig)) == rig
    if isinstance(rig, Cluster):
        plan_once(Cluster(tuple(Rig(each.host, each.gpus[:1]) for each in rig.rigs[:2]), rig.network))
    else:
        plan_once(Rig(rig.host, rig.gpus[:2]))


@functools.cache
def plan_once(rig):
    if isinstance(rig, Cluster):
        format_plan(make_cluster_plan(flash_next("iq3_s"), rig, [PlanOptions()] * len(rig.rigs)))
    else:
        format_plan(make_plan(flash_next("iq3_s"), rig, PlanOptions()))


@functools.cache
def planning_tables():
    return Tables(Problem.of(flash_next("iq3_s"), named_rig("four-equal"), PlanOptions()))


def read_plan(data, folder):
    saved = read_saved_plan(written(folder, data), flash_next("iq3_s"))
    with suppress(stability.Outdated):
        stability.revive(saved, planning_tables(), best_seconds=1e3)


def plan_seeds():
    problem = planning_tables().problem
    for flags in ({}, {"gpus": "0"}, {"helpers": "2,3"}):
        plan = make_plan(flash_next("iq3_s"), named_rig("four-equal"), parse_options(flags))
        yield stability.record(plan, problem).model_dump_json().encode()


def read_measured(data, folder):
    path = measurements.measurements_path(folder, flash_next("iq3_s"))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    Corrections(
        replace(planning_tables().problem, measured=measurements.read_measurements(folder, flash_next("iq3_s")))
    )


def measured_seeds():
    plan = make_plan(flash_next("iq3_s"), PAIR, PlanOptions())
    yield (
        b'{"version": 1, "measurements": [%s]}' % measurements.Measurement.of(plan, 90, 3000).model_dump_json().encode()
    )


def read_entry(data, folder):
    """The same bytes as an entry, and as the description that `strata cache` shows."""
    entries = Entries(folder / FOLDER / "model", {})
    entries.path(SPAN).mkdir(parents=True, exist_ok=True)
    for path in (entries.path(SPAN, "layer"), entries.folder / DESCRIPTION):
        path.write_bytes(data)
    with redirect_stdout(io.StringIO()) as listing:
        cache.run(Namespace(action="list", ids=[], strata_state_dir=folder))
    assert listing.getvalue().replace("\n", "").isprintable()
    entries.read_into(SPAN, "layer", "", payload := memoryview(bytearray(len(PAYLOAD))))
    assert payload == PAYLOAD


def entry_seeds():
    with tempfile.TemporaryDirectory() as folder:
        entries = Entries(Path(folder, "model"), {"model": "m.gguf", "kv_cache_dtype": "auto"})
        entries.write(SPAN, "layer", "", memoryview(PAYLOAD))
        return [entries.path(SPAN, "layer").read_bytes(), (entries.folder / DESCRIPTION).read_bytes()]


def read_flags(data, folder):
    """Sizes, and the flags that hold them. Bytes that are not UTF-8 arrive as they do in sys.argv."""
    text = os.fsdecode(data[:200])
    for name in (*Settings.model_fields, *Limits.model_fields):
        with suppress(StrataError):
            parse_options({name: text})
    try:
        assert 0 <= parse_size(text) <= LARGEST
    except ValueError as error:
        assert repr(text) in str(error)  # ours, and not one of float's


def read_card_name(data, folder):
    catalog.find_card(data.decode(errors="replace"))


def read_config_file(data, folder):
    parser, path = ArgumentParser(), str(written(folder, data))
    add_flags(parser)
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--hf-overrides", type=json.loads)
    parser.add_argument("--enforce-eager", action=BooleanOptionalAction)
    config_file.asks_for_strata(path)
    config_file.read_flags(path, parser._option_string_actions)


CONFIG = b"plugin: strata\napi-key: [a, b]\nenforce-eager: no\nstrata-gpus:\n- 0\nhf-overrides.a: {b: [1e3, 'c']}\n"

TARGETS = {
    "card": Target(read_card_name, lambda: [b"RTX 4060 Ti (8 GB)", b"3090"], PlanError),
    "config": Target(read_config_file, lambda: [CONFIG], StrataError),
    "gguf-header": Target(read_gguf, headers.originals, (StrataError, PlanError)),
    "gguf-metadata": Target(
        lambda data, folder: read_gguf(headers.edited(data), folder), lambda: [bytes(40)], (StrataError, PlanError)
    ),
    "overrides": Target(overrides.read, lambda: [bytes(20)], (StrataError, PlanError)),
    "mmproj": Target(pictures.read_mmproj, lambda: [bytes(20)], StrataError),
    "picture": Target(pictures.read_picture, pictures.seeds, pictures.VLLMValidationError),
    "profile": Target(read_profile, profile_seeds, StrataError),
    "quantized": Target(quantized.read, lambda: [bytes(20)], (StrataError, PlanError)),
    "requests": Target(requests.read, requests.seeds, ()),
    "rig": Target(read_rig_file, lambda: map(Path.read_bytes, RIGS.glob("*.toml")), PlanError),
    "plan": Target(read_plan, plan_seeds, PlanError),
    "measured": Target(read_measured, measured_seeds, PlanError),
    "entry": Target(read_entry, entry_seeds, Damaged),
    "sizes": Target(read_flags, lambda: [b"11.5 GiB", b"0:12gb,GPU-5d:.5T", b"40%", b"32K", b"auto"], ()),
}

"""Compile every kernel for a card that is not here: `python -m tests.support.cross_compile SM [TYPE ...]`.

Prints a JSON line per kernel with its shared memory and spills. It has a process of its own, with the interpreter off.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from strata_kernels import cards
from strata_kernels.cache import fetch, lookup, rounds
from strata_kernels.drafts.accept import accept_drafts
from strata_kernels.drafts.confidence import note_confidences
from strata_kernels.drafts.repeats import Texts, continue_repeats
from strata_kernels.experts import grouping
from strata_kernels.experts.compute import ExpertPass, ExpertShape
from strata_kernels.experts.gating import Activation
from strata_kernels.experts.routing import route
from strata_kernels.helper import dealing, dispatch, fills
from strata_kernels.helper.half_range import RescaledPass
from strata_kernels.helper.tables import HelperLayer
from strata_kernels.host import mailbox, prompt_rows, stopwatch
from strata_kernels.host.row_reader import RowReader
from strata_kernels.host.row_requests import RowRequests
from strata_kernels.int8 import dense as int8_dense
from strata_kernels.int8.experts import Int8Pass
from strata_kernels.kv.cells import CellCache
from strata_kernels.kv.expanded import Requests, attend_expanded
from strata_kernels.matmul import dense
from strata_kernels.matmul.hyper_connection import Projections, mix_streams
from strata_kernels.pooled import pages, streams
from strata_kernels.pooled.attention import Window, attend
from strata_kernels.pooled.layout import Ring, Rows
from strata_kernels.pooled.picking import pick
from strata_kernels.pooled.pooling import Finish, pool
from strata_kernels.pooled.rotation import rotate
from strata_kernels.quants import types as quant_types

HIDDEN, EXPERTS, TOP_K, RANK = 2560, 512, 10, 320
SM_SHARED_KIB = {75: 64, 80: 164, 86: 100, 89: 100, 90: 228, 120: 100}  # from CUDA's programming guide


class AbsentCard:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_instead_of_launching(capability, on_kernel):
    triton.runtime.driver.set_active(AbsentCard(capability))
    cards.card_of = lambda _: cards.Card(48, SM_SHARED_KIB[capability] << 10, 48 << 20, capability >= 90)
    run = JITFunction.run
    JITFunction.run = lambda self, *args, warmup, **kwargs: on_kernel(run(self, *args, warmup=True, **kwargs))


def shape_of(qtype):
    width = 768 if qtype.block_weights == 256 else 640
    return ExpertShape(HIDDEN, width, qtype, qtype, qtype, has_factors=qtype == quant_types.NVFP4)


def launch_typed_kernels(qtype, dtype):
    x, matrix = torch.empty(4, HIDDEN, dtype=dtype), dense.PackedMatrix(0, qtype, HIDDEN, HIDDEN)
    dense.expand_rows(matrix, torch.empty_like(x))
    for spans in (None, torch.empty(1, dtype=torch.int64)):
        dense.matvec(matrix, x[:1], torch.empty_like(x), spans)
        if not qtype.is_float:
            dense.tall_matvec(matrix, x[:1], torch.empty_like(x), spans)
        dense.window(matrix, x.repeat(dense.MAX_MATVEC_TOKENS // 4, 1), torch.empty_like(x), spans)
    launch_expert_kernels(shape_of(qtype), dtype)


def launch_expert_kernels(shape, dtype):
    x = torch.empty(4, shape.hidden, dtype=dtype)
    ids, placement = torch.empty(4, TOP_K, dtype=torch.int32), lookup.Placement.empty(EXPERTS, x.device)
    work = ExpertPass(shape, x, ids, placement.addresses)
    groups = grouping.PairGroups.empty(ids, EXPERTS)
    work.run_pairs(groups, groups.listed)
    work.run_window(groups, groups.listed)
    for pairs_per_tile in (32, 128):
        work.run_range(groups._replace(pairs_per_tile=pairs_per_tile), range(EXPERTS))


def launch_int8_kernels(qtype, dtype):
    x, ids = torch.empty(4, HIDDEN, dtype=dtype), torch.empty(4, TOP_K, dtype=torch.int32)
    int8_dense.linear(dense.PackedMatrix(0, qtype, HIDDEN, HIDDEN), x, torch.empty_like(x))
    work = Int8Pass(shape_of(qtype), x, ids, lookup.Placement.empty(EXPERTS, x.device).addresses)
    work.run_range(grouping.PairGroups.empty(ids, EXPERTS, 128), range(EXPERTS))


def launch_untyped_kernels(dtype):
    ids, longs = torch.empty(4, TOP_K, dtype=torch.int32), torch.empty(8, dtype=torch.int64)
    x, floats = torch.empty(4, HIDDEN, dtype=dtype), torch.empty(8)
    placement = lookup.Placement.empty(EXPERTS, ids.device)
    pool, sources = lookup.Pool(longs, ids.flatten(), ids, longs), lookup.Sources(longs, longs, ids)
    history = lookup.History(longs, floats, longs)
    layer = lookup.LayerLookup(pool, 0, history, sources, placement, longs, (704000, 704000, 921600), 48)
    for mode in lookup.Mode:
        layer.place(ids, mode, groups=None if mode.name == "SHORT_PROMPT" else grouping.PairGroups.empty(ids, EXPERTS))
    swapping = layer._replace(swaps=lookup.Swaps(ids, longs))
    swapping.place(ids, lookup.Mode.DECODE, groups=grouping.PairGroups.empty(ids, EXPERTS))
    box = mailbox.Mailbox(longs, ids, ids, ids, longs, ids, floats, x, floats)
    for each, guesses in ((layer, None), (swapping, (longs, layer))):
        fetch.fetch(each, placement.fetches)
        mailbox.post(box, 0, each, (x, ids, floats), guesses, is_prompt=True)
    rounds.line_up(rounds.Line.empty(ids, EXPERTS, 32), layer, ids, 1 << 40, 32)
    mailbox.await_ram(box, swapping, longs, 1 << 40, longs, in_place=True)
    mailbox.await_cpu(box, layer, longs, longs)
    prompt_rows.tally(longs.new_empty(2 * EXPERTS + 1), ids, ids, longs)
    prompt_rows.hand_out(box, 5, ids, x, ids)
    prompt_rows.take_back(box, 5, ids, x)
    row_requests = RowRequests(RowReader([(Path(__file__), 0, 1)], 1), longs, longs)
    row_requests.open(
        longs.new_zeros(mailbox.NUM_FLAGS), longs
    )  # the host reads them, and must find nothing to wait for
    row_requests.post(longs)
    row_requests.wait()
    dense.reorder_columns(x, longs)
    dense.expand_rows(dense.PackedMatrix(0, quant_types.F8_E4M3, 4, 160), x.new_empty(4, 160))
    grouping.group_pairs(ids, EXPERTS, 32)
    grouping.combine(x, ids, floats, stopwatch=longs)
    grouping.combine(x, ids, floats, grouping.CpuShare(ids, ids, floats), shared=grouping.SharedShare(x, floats))
    note_confidences(x, floats[:4, None], longs)
    route(x, *(dense.PackedMatrix(0, quant_types.BF16, rows, HIDDEN) for rows in (EXPERTS, 1)), TOP_K, True, ids.bool())
    for name, gate in (("BF16", "BF16"), ("Q8_0", "F32")):
        qtype, wide = quant_types.BY_NAME[name], 4 * HIDDEN
        down, up = dense.PackedMatrix(0, qtype, RANK, wide), dense.PackedMatrix(0, qtype, wide, RANK)
        mix_streams(x.repeat(1, 4), Projections(down, dense.PackedMatrix(0, quant_types.BY_NAME[gate], 4, wide), up, 4))
    stopwatch.start(longs)
    stopwatch.stop(longs)
    accept_drafts(longs, ids.flatten(), ids.flatten(), 3)
    continue_repeats(longs.view(2, 4), floats, Texts(ids, ids), longs, ids)
    launch_kernels_for_helpers(layer, (x, ids, floats))
    launch_helper_kernels(dtype)
    launch_kv_kernels(cell_bytes=2048)


def launch_kv_kernels(cell_bytes):
    rows, picks = torch.empty(16, cell_bytes, dtype=torch.uint8), torch.empty(4, 2052, dtype=torch.int32)
    cache = CellCache(rows, (1, 1, 1600), range(1, 2), 0, 0)
    cache.write(0, rows, torch.empty(4, dtype=torch.int64))
    cache.locate(0, picks, picks[0], picks[:, :164])


def buffers_of(dtype):
    ids, floats = torch.empty(4, TOP_K, dtype=torch.int32), torch.empty(8)
    x, addresses = torch.empty(4, HIDDEN, dtype=dtype), torch.empty(3, EXPERTS, dtype=torch.int64)
    return dispatch.Buffers(ids, ids, floats, x, floats), dispatch.Batch(ids, floats, x, addresses)


def launch_kernels_for_helpers(layer, routed):
    """Those that a stage runs."""
    (x, ids, floats), longs, lanes = routed, layer.counters, layer.placement.lanes
    for count in (1, 2):
        view = HelperLayer(layer.pool, 0, ids, layer.history, longs, longs, (lanes,) * count, layer.matrix_bytes, 48)
        dealing.deal(view, ids, dealing.Terms(dealing.Prices(floats, floats), 8, lanes, False), lanes)
        fills.order_fill(view, longs, TOP_K, fills.RamWatch(lanes, longs, longs) if count == 2 else None)
        grouping.combine(x, ids, floats, None, longs, [grouping.HelperShare(ids, floats)] * count)
    for dtype in (x.dtype, torch.float16):
        dispatch.post(buffers_of(dtype)[0], x, ids, floats, lanes)
    stopwatch.hand_over(longs, longs)


def launch_helper_kernels(dtype):
    (buffers, batch), matrix_bytes = buffers_of(dtype), (704000, 704000, 921600)
    dispatch.receive(buffers, batch, 0, 1 << 40, matrix_bytes)
    grouping.group_pairs(batch.ids, EXPERTS, 32)
    dispatch.send(buffers, batch, 0, batch.x.float() if dtype == torch.float16 else batch.x)
    fills.fill(batch.addresses, batch.addresses, matrix_bytes, batch.addresses)


def launch_rescaled_kernels(qtype):
    """The experts of a helper that has no bfloat16."""
    batch, shape = buffers_of(torch.float16)[1], shape_of(qtype)
    middle = batch.x.new_empty(4, shape.width)
    work = RescaledPass(shape, batch, middle.float(), middle, batch.x.float())
    groups = grouping.PairGroups.empty(batch.ids, EXPERTS)
    work.run_pairs(groups, groups.listed)
    work.run_window(groups, groups.listed)
    work.run_range(groups, range(EXPERTS))


def launch_pooled_kernels():
    """At the sizes of GLM-5.3-Flash and DeepSeek-V4-Flash."""
    ints, floats = torch.empty(4, 512, dtype=torch.int32), torch.empty(128, 512)
    x, cache = torch.empty(4, 64, 512, dtype=torch.bfloat16), torch.empty(2, 1, 1024, 16, dtype=torch.bfloat16)
    step, frequencies = pages.Step(ints[:, :3], ints[0, :3], ints, 1024, 100, 1 << 20), floats[0, :32]
    window, members, keys = Ring(512, 127), Ring(2560, 7), Rows(128, 4)
    pages.locate(step.places, step.firsts, ints[0], ints[0].long(), 64)
    pages.put(step, cache, Rows(512), x[:, 0])
    for each, ring in ((step, window), (step._replace(most_tokens=1), members)):
        pages.with_history(each, cache, ring, x[:, 0])
    rotate(x, ints[0].long(), frequencies, eps=1e-6)
    rotate(x[:, :1], ints[0].long(), frequencies, sign=-1)
    for rows, finish in ((Rows(512, 128), Finish(x, 1e-6, frequencies)), (keys, None)):
        pool(step, cache, rows, members, x, floats[:, : rows.width], 0, finish)
    pool(step, cache, Rows(512, 4), members, x, floats.view(64, -1), 0, Finish(x, 1e-6, frequencies))
    pick(step, cache, keys, x, x[..., 0], 512)
    attend(step, cache, Rows(512), x, 0.06, ints, 4)
    for rows, picks in ((None, None), (Rows(512, 128), None), (Rows(512, 4), ints)):
        attend(step, cache, rows, x, 0.04, picks, window=Window(window, x, floats))
    residual, pending = x.new_empty(4, 4, 4096), streams.Pending(x, floats, floats)
    streams.write(residual, pending)
    streams.write_and_read(residual, pending, streams.Mixer(floats[:24], floats, floats, 1e-6, 1e-6, 20), x)
    streams.write_and_read(residual, None, streams.Mixer(floats[:4], floats, floats, 1e-6, 1e-6), None)


def launch_latent_prompts():
    """At the sizes of DeepSeek-V3 and GLM-4.7-Flash."""
    starts = torch.empty(2, dtype=torch.int32)
    for widths in ((192, 128), (256, 256)):
        keys, values = (torch.empty(4, 20, width, dtype=torch.bfloat16) for width in widths)
        for length in (4, 5):  # transformers' classes hand over their queries by head
            queries = keys.new_empty(20, length, widths[0]).transpose(0, 1)
            attend_expanded(queries, keys, values, Requests(starts, starts, length), 0.07, is_causal=length == 4)


def is_thread_by_thread(kernel):
    """Whether tensor-core instructions of our own get element i from thread i, as they are written for."""
    code = kernel.asm["ttgir"]
    names = {name for line in code.splitlines() if "mma.sync" in line for name in re.findall(r"#\w+(?=>)", line)}
    return all(f"{name} = #ttg.blocked<{{sizePerThread = [1, 1], threadsPerWarp = [32, 1]," in code for name in names)


def stack_bytes(kernel):
    """What each thread keeps in local memory. None of these kernels has a use for that but to spill registers."""
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main():
    capability, label = int(sys.argv[1]), ""

    def report(kernel):
        assert is_thread_by_thread(kernel), (label, kernel.name)
        copied = sum(map(int, re.findall(r"shared_rows\[(\d+)\]", kernel.asm["ptx"])))
        shared = kernel.metadata.shared + copied
        memory = {"shared": shared, "copied": copied, "stack": stack_bytes(kernel)}
        print(json.dumps({"type": label, "kernel": kernel.name, "hash": kernel.hash, **memory}), flush=True)

    compile_instead_of_launching(capability, report)
    if capability < 80:  # only ever a helper, for a bfloat16 model
        launch_helper_kernels(torch.float16)
        for label in sys.argv[2:]:
            launch_rescaled_kernels(quant_types.BY_NAME[label])
        return
    if sys.argv[2:] == ["ATTENTION"]:
        launch_pooled_kernels()
        launch_latent_prompts()
        return
    if sys.argv[2:] == ["BIASED"]:  # gpt-oss's
        shape = ExpertShape(2880, 2880, *[quant_types.MXFP4] * 3, False, True, Activation(0, 7.0, 1.702, 1.0))
        launch_expert_kernels(shape, torch.bfloat16)
        return
    if sys.argv[2:3] == ["INT8"]:
        for label in sys.argv[3:]:
            launch_int8_kernels(quant_types.BY_NAME[label], torch.bfloat16)
        return
    launch_untyped_kernels(torch.bfloat16)
    for label in sys.argv[2:]:
        launch_typed_kernels(quant_types.BY_NAME[label], torch.bfloat16)


if __name__ == "__main__":
    main()

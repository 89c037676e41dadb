"""Every constant of the cost model, with its source.

"Fitted" and "measured" refer to the runs in docs/performance.md. "Published" figures are other engines' reports on
Flash-Next's real weights. "Assumed" ones have not been measured.
"""

from strata_placement.rig import Capability
from strata_placement.sizes import GIB, MIB

# VRAM. Measured: besides weights, KV and slots, a worker holds 1,237 MiB with one decode graph and 1,353 MiB with five.
STAGE_BYTES = 1100 * MIB  # the CUDA context, kernels and workspaces; how the sum divides is assumed
SAMPLER_BYTES = 110 * MIB  # logits and the sampler, on the last stage
GRAPH_BYTES_PER_LAYER = 0.6 * MIB  # for each number of requests and of drafts that is captured
DRAFT_GRAPH_BYTES = 64 * MIB  # assumed
HELPER_BYTES = 800 * MIB  # assumed: a context, the expert kernels, and buffers for a piece of a prompt
# Measured, in copies of the recurrent state: vLLM rounds it up to blocks, and saves more as a conversation grows.
STATES_IN_USE, STATES_AT_MOST = 2.15, 4.7
STATES_PER_DRAFT_TOKEN = 1.43  # one more block in each of vLLM's groups of state

# RAM.
RAM_MARGIN, RAM_MARGIN_SHARE = 3 * GIB, 0.05  # what --strata-ram auto leaves free: the larger of these
ENGINE_RAM, STAGE_RAM = 3 * GIB, 2 * GIB  # assumed: the server's processes, and each further stage's

# Routing. The share of routed experts that miss, by the share of experts held. The first four are published, for 1,600,
# 4,500, 7,100 and 10,000 of 24,576 slots; the last two are LRU on a synthetic pack.
MISS_CURVE = ((0.065, 0.5), (0.183, 0.2), (0.289, 0.11), (0.407, 0.062), (0.65, 0.021), (0.8, 0.0085))
CURVE_SPARSITY = 512 / 10  # experts for each one used, in the model of that curve
WINDOW_EXPONENT = 0.8  # published: 2, 3 and 4 tokens miss 1.75, 2.4 and 3.05 times what one does
ACCEPTANCE = 0.72  # of each draft token; published: from 53% on prose to 85% on JSON
# From this many pairs per expert, a chunk routes to nearly all of them, and there is no point in waiting to see which.
LONG_PAIRS_PER_EXPERT = 16
MIDDLE_PAIRS_PER_EXPERT = 80  # assumed: from here on a gaming card is bound by its arithmetic, and not by the link
DISK_BOUND_SHARE = 0.1  # assumed: of experts on disk. Fewer, being the coldest, are seldom missed.
FRESH_PROMPT_SHARE = 0.25  # assumed: of requests, those whose prompt is as long as the workload's, and not cached
NEARLY_RESIDENT = 0.9  # assumed: the share that every stage must hold before a chunk is shortened for overlap

# A card. Fitted to iq3_s, on the H200 and the desktop profile.
LAYER_SECONDS = 70e-6  # of small kernels in a decode graph, whatever the bandwidth
STEP_SECONDS = 1e-3  # to sample, and to prepare the next step
WEIGHTS_PER_CYCLE = 14  # that an SM decodes; measured: 13 to 15
SCORED_SHARE = 0.42  # of the head, for each draft; measured
VRAM_EFFICIENCY = 0.65  # of the rated bandwidth, on packed weights
PROMPT_LAYER_SECONDS = 3e-3  # to launch a layer with no graph; fitted to the first token of a short prompt
DRAFT_PROMPT_SECONDS = 0.08  # fitted: for each request, pages move to the drafts' states and buffers
UNHIDDEN_SHARE = 0.1  # of the shorter of streaming and computing, which the longer fails to hide
LINK_EFFICIENCY = 46 / 53  # measured: a kernel that reads pinned RAM, against the copy engine
DRAFT_PASS_SECONDS = 100e-6  # measured: besides its layer and the head
MISS_FACTOR = 1.5  # fitted: lanes seldom end together, late fetches delay others, and a reply starts with a cold cache
REFETCHED_SHARE = 0.5  # assumed: of the slots lent to a prompt, those whose experts are wanted again

# The CPU lane. Measured with AVX2: 100 us for an IQ2 or IQ3 expert on 4 threads. AVX-512 is not priced.
CPU_WEIGHTS_PER_SECOND = 12e9  # on each thread
CPU_LAYER_SECONDS = 50e-6  # measured: to post, to wake the team, and to read its sums
RAM_EFFICIENCY = 0.7  # assumed: the most of RAM's bandwidth that the lane reaches
MOST_THREADS = 32  # an expert has too few rows for more
SMALL_CPU_CORES = 8  # up to here, a thread more gains more than the API server costs by having no core of its own

# An n-gram table on disk. Fitted: each of a token's 16 rows takes as long as 8 KB of a long read.
TABLE_BYTES_PER_TOKEN = 16 * 8000

# KV that is paged to RAM.
CELL_TABLE_BYTES = 6  # on the card, for each cell in RAM
CELL_LOOKUP_SECONDS = 25e-6  # assumed: five small kernels in each sparse layer
NEW_PICKS = 0.3  # assumed: the share of a token's picks that fall anywhere in the context, and not where others' did

# Between cards. No run has had two physical ones.
HANDOFF_SECONDS = 200e-6  # assumed: one process wakes the next, which launches its graph
PREPARING_SECONDS = 0.5e-3  # assumed: of a later stage's step, which shows once it has no earlier stage to wait for
NETWORK_HANDOFF_SECONDS = 200e-6  # assumed: what gloo and vLLM's queues add to the network's own latency
HELPER_LAYER_SECONDS = 6e-6  # what each helper costs its stage; assumed, at twice the measured cost of an idle mailbox
HELPER_LATENCY_SECONDS = 30e-6  # assumed: until a helper starts on its work
# A helper's slot against one of the stage's own, by the tokens that pass during a fill. From the simulation of
# granite in benchmarks/README.md, with misses taken to fall by a constant factor for each slot. The last is also about
# what is published for the best fixed set, which a helper with no fills would hold.
HELPER_SLOT_WORTH = ((1, 0.95), (4, 0.88), (16, 0.39))


def flops_per_cycle(capability: Capability) -> float:
    """What one SM sustains on packed weights.

    Hopper's is fitted. The others are assumed, in line with their makers' 16-bit rates. On Turing, Triton uses no
    tensor cores.
    """
    if capability < (8, 0):
        return 64
    return {(8, 0): 550, (9, 0): 800, (10, 0): 800, (10, 3): 800}.get(capability, 300)

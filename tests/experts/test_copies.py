import ctypes

import numpy as np

from strata_kernels import native
from strata_vllm.device.driver import list_copies
from strata_vllm.experts.lanes.prefetch import merged_copies


def test_neighbours_at_both_ends_copy_as_one_but_never_across_tensors():
    experts, sizes = np.array([0, 1, 3]), np.array([[16], [16], [32]])
    targets, sources = (
        np.array([[0], [64], [128]]) + experts * sizes,
        np.array([[1000], [1064], [2000]]) + experts * sizes,
    )
    sources[2, 1] = 3000

    assert merged_copies(targets, sources, [16, 16, 32]).tolist() == [
        [0, 1000, 32], [48, 1048, 16], [64, 1064, 32], [112, 1112, 16],
        [128, 2000, 32], [160, 3000, 32], [224, 2096, 32],
    ]  # fmt: skip


def test_copies_are_queued_in_order_until_the_driver_fails():
    seen, copies = [], list_copies(np.arange(4) << 40, np.arange(4), 9)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_size_t, ctypes.c_void_p)
    def copy(*arguments):
        seen.append(arguments)
        return 700 * (len(seen) == 3)

    assert native.library().strata_queue_copies(copy, copies.ctypes.data, 4, 5) == 700
    assert seen == [(0, 0, 9, 5), (1 << 40, 1, 9, 5), (2 << 40, 2, 9, 5)]

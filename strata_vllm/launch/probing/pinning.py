"""How much RAM the driver pins. No call reports its limit, so this tries, as the server would."""

import ctypes
import mmap

from strata_placement.sizes import MIB
from strata_vllm.device.cards import Card
from strata_vllm.launch.probing.cuda import Cuda

PIECE_BYTES = 256 * MIB
_PORTABLE_AND_MAPPED = 0x3


def measure_pinnable(card: Card, most: int) -> int:
    """Up to `most` bytes, which are all given back."""
    cuda, pinned = Cuda(card), 0
    with cuda.context() as stack:
        while pinned < most:
            size = min(PIECE_BYTES, most - pinned)
            memory = stack.enter_context(mmap.mmap(-1, size + -size % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE))
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
            if cuda.library.cuMemHostRegister_v2(address, ctypes.c_size_t(len(memory)), _PORTABLE_AND_MAPPED):
                break
            stack.callback(cuda.call, "cuMemHostUnregister", address)
            pinned += size
    return pinned

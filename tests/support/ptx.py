"""Lets Triton's interpreter run the int8 kernels' inline PTX, from the text that a card gets, by NVIDIA's PTX manual.

Shared memory starts as noise. An access that is misaligned, out of bounds, or races with another warp's or with a copy
that nobody has waited for, fails.
"""

import ctypes
import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

STATIC_SHARED_BYTES = 48 << 10
NOBODY, SEVERAL, A_COPY = -1, -2, -3
NOISE = np.random.default_rng(0).integers(256, size=STATIC_SHARED_BYTES, dtype=np.uint8)


class SharedMemory:
    def __init__(self):
        self.data, self.end = NOISE.copy(), 0
        self.is_allocated = np.zeros(STATIC_SHARED_BYTES, bool)
        self.writer, self.reader = np.full((2, STATIC_SHARED_BYTES), NOBODY)  # the warp, since the last barrier

    def allocate(self, num_bytes):
        start, self.end = self.end, self.end + -(-num_bytes // 16) * 16
        assert self.end <= STATIC_SHARED_BYTES
        self.is_allocated[start : start + num_bytes] = True
        return start

    def barrier(self):
        self.reader[:], self.writer[self.writer != A_COPY] = NOBODY, NOBODY

    def wait_for_copies(self):
        self.writer[self.writer == A_COPY] = SEVERAL

    def read(self, starts, size):
        at, warps = self._reach(starts, size, np.arange(len(starts)))
        assert _are_own(self.writer[at], warps), "a read races with a write"
        earlier, self.reader[at] = self.reader[at], warps
        self.reader[at[(self.reader[at] != warps) | ((earlier != NOBODY) & (earlier != warps))]] = SEVERAL
        return self.data[at]

    def write(self, starts, data, threads, is_copy=False):
        at, warps = self._reach(starts, data.shape[1], threads)
        assert _are_own(self.reader[at], warps), "a write races with a read"
        self.data[at], self.writer[at] = data, A_COPY if is_copy else warps
        assert (self.data[at] == data).all(), "threads write different values to one place"

    def _reach(self, starts, size, threads):
        at = starts[:, None].astype(np.int64) + np.arange(size)
        assert (starts % size == 0).all() and (at >= 0).all() and self.is_allocated[at].all()
        return at, threads[:, None] // 32


def _are_own(users, warps):
    return ((users == NOBODY) | (users == warps)).all()


def _multiply(a, b, c):
    """Thread 4g + t has columns 4t to 4t + 3 of each 16: of rows g and g + 8 in turn, and of vector g."""
    a = np.stack(a).view(np.int8).reshape(len(b), 2, -1, 8, 16).astype(np.int32)
    b = np.stack(b).view(np.int8).reshape(len(b), -1, 8, 16).astype(np.int32)
    products = np.einsum("khwgc,kwnc->hwgn", a, b).reshape(2, -1, 2)
    return [products[i // 2, :, i % 2] + c[i].view(np.int32) for i in range(4)]


def run(shared, code, registers):
    """`registers` has each operand's value for every thread, by its name."""
    is_active = True
    for statement in filter(None, (each.strip() for each in code.strip("{ }").split(";"))):
        is_guarded = statement.startswith("@p ")
        name, _, rest = statement.removeprefix("@p ").partition(" ")
        groups = [re.findall(r"[$\w]+", each) for each in re.findall(r"\{.*?\}|\[.*?\]|[^,\s]+", rest)]
        values = [[int(each) if each.isdigit() else registers.get(each) for each in group] for group in groups]
        results = []
        if name == ".shared":
            registers["shared_rows"] = np.array([shared.allocate(values[-1][-1])], np.int32)
        elif name.startswith("mov."):
            results = [np.int32(values[1][0]).reshape(-1)]
        elif name in ("setp.ge.s32", "setp.gt.s32"):
            is_active = (np.greater_equal if ".ge." in name else np.greater)(values[1][0], values[2][0])
        elif name == "mad.wide.u32":
            results = [values[1][0].view(np.uint32).astype(np.int64) * values[2][0] + values[3][0]]
        elif name == "cp.async.wait_all":
            shared.wait_for_copies()
        elif name == "bar.sync":
            shared.barrier()
        elif name.startswith("cp.async.") and is_guarded:
            sources, size = sum(values[1])[is_active], values[2][0]
            assert (sources % size == 0).all()
            data = np.frombuffer(b"".join(ctypes.string_at(each, size) for each in sources.tolist()), np.uint8)
            shared.write(sum(values[0])[is_active], data.reshape(-1, size), np.flatnonzero(is_active), is_copy=True)
        elif name.startswith("st.shared."):
            data = np.stack([each.view(np.uint32) for each in values[1]], axis=1).view(np.uint8)
            shared.write(sum(values[0]), data, np.arange(len(data)))
        elif name.startswith("ld.shared.") and name.endswith("32"):
            results = shared.read(sum(values[1]), 4 * len(groups[0])).view(np.uint32).T
        elif name == "ldmatrix.sync.aligned.m8n8.x4.shared.b16":
            results = shared.read(sum(values[1]), 16).view(np.uint32).reshape(-1, 4, 32).swapaxes(0, 1).reshape(4, -1)
        elif name == f"mma.sync.aligned.m16n8k{16 * len(values[2 % len(values)])}.row.col.s32.s8.s8.s32":
            results = _multiply(*values[1:])
        else:
            assert name == ".reg", statement
        if len(results):
            registers.update(zip(groups[0], results, strict=True))


@contextmanager
def interpreting():
    memory, set_program = [], InterpreterBuilder.set_grid_idx

    def start_program(self, *index):
        memory[:] = [SharedMemory()]
        set_program(self, *index)

    def inline_asm(self, code, constraints, inputs, types, is_pure, pack):
        assert len(constraints.split(",")) == len(types) + len(inputs) and constraints.count("=") == len(types)
        registers = {f"${len(types) + i}": each.data.ravel() for i, each in enumerate(inputs)}
        run(memory[0], code, registers)

        def get_result(i):
            dtype, shape = types[i].scalar, inputs[0].data.shape if inputs else (1,)
            words = np.broadcast_to(registers[f"${i}"], np.prod(shape)).copy().reshape(shape)
            return TensorHandle(words.view(np.float32 if dtype.is_fp32() else dtype.name), dtype)

        return SimpleNamespace(get_result=get_result)

    def fused_multiply_add(self, x, y, z):
        return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(np.float32), z.dtype.scalar)

    replaced = {
        "set_grid_idx": start_program,
        "create_inline_asm": inline_asm,
        "create_barrier": lambda self: memory[0].barrier(),
        "create_fma": fused_multiply_add,
    }
    with ExitStack() as stack, np.errstate(all="ignore"):  # vectors past the last one are noise
        for name, function in replaced.items():
            stack.enter_context(mock.patch.object(InterpreterBuilder, name, function))
        stack.enter_context(mock.patch.object(tl.tuple, "__radd__", lambda self, left: (*left, *self), create=True))
        yield

"""Emits a Plan for a GPU: its kernels, and one function on the host that launches them.

    status run(pointers, sizes, scratch, queue, kernels)

The first three are as on a CPU. `kernels` holds the driver's handle for each kernel. The status may
also be `MISALIGNED`, with the argument's position in the first of `pointers`; or be negative, for an
error of the driver's or of cuBLAS's.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from einfuse.codegen.builder.ir import (
    F32,
    F64,
    I32,
    I64,
    IMPORT_PREFIX,
    POINTER,
    VOID,
    WORD,
    Builder,
    Index,
    Module,
    Value,
)
from einfuse.codegen.cpu.kernel import BAD_INDEX, DONE, ENTRY, Entry
from einfuse.codegen.gpu.frames import CONTEXT, FAULT, STREAM, DeviceFrame, HostFrame
from einfuse.codegen.gpu.lookups import GatherThreads, TallyThreads
from einfuse.codegen.gpu.mathematics import define_library
from einfuse.codegen.gpu.threads import EliminationThreads, SparseThreads, Threads, special_register
from einfuse.codegen.indices import worst_index
from einfuse.codegen.scope import Scope
from einfuse.codegen.tasks import divide, product, walk
from einfuse.planning.bodies import Elimination, Lookup, Sparse, Tally
from einfuse.planning.plan import Gemm, Guard, Nest, Plan, Stage, all_stages
from einfuse.planning.sizes import expected
from einfuse.planning.target import Gpu

MISALIGNED = 3
CUBLAS_ERRORS = 10_000
"""Added to the number of an error of cuBLAS's."""
KERNEL_PREFIX = "stage"
_WORKSPACE_ALIGNMENT = 256

_EMITTERS: dict[type, type[Threads]] = {
    Sparse: SparseThreads,
    Lookup: GatherThreads,
    Tally: TallyThreads,
    Elimination: EliminationThreads,
}
_CUDA_TYPES = {
    "float32": 0,
    "float64": 1,
    "float16": 2,
    "complex64": 4,
    "complex128": 5,
    "bfloat16": 14,
}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32, _DEFAULT_ALGORITHM = 68, 70, 77, -1


class Sources(NamedTuple):
    host: str
    device: str


def emit_launches(plan: Plan) -> Sources:
    host, device = Module(), Module(aligned=True, converts_half=True)
    with host.function("launch_all", I64, [POINTER] * 5, internal=True) as b:
        *arguments, kernels = b.arguments
        frame = HostFrame(b, plan, *arguments)
        _refuse_bad_calls(frame)
        _Launches(frame, kernels, device).emit(plan.items, frame.pointers)
        b.give(DONE)

    with host.function(ENTRY, I64, [POINTER] * 5) as b:
        # With no context, the caller has made its own current.
        context = HostFrame(b, plan, *b.arguments[:4]).queued(CONTEXT)
        with b.when(context.differs(0)):
            _call(b, "cuCtxPushCurrent", context)
        status = b.call(b.symbol("launch_all"), I64, *b.arguments)
        with b.when(context.differs(0)):
            _call(b, "cuCtxPopCurrent", b.reserve(WORD))
        b.give(status)
    define_library(device)
    return Sources(str(host), str(device))


def _call(b: Builder, name: str, *arguments: Index, errors: int = 0) -> None:
    """Call a function that gives an error's number, and return from this one if it does."""
    status = b.call(IMPORT_PREFIX + name, I32, *arguments).cast("zext", I64)
    with b.when(status.differs(0)):
        b.give(-(status + errors))


def _refuse_bad_calls(frame: HostFrame) -> None:
    b, plan = frame.b, frame.plan
    with b.when(frame.queued(FAULT).load(I64).differs(0)):
        b.give(BAD_INDEX)
    # A misaligned access would end the context, for every library in the process.
    views = [v for stage in all_stages(plan.items) for op in stage.operations for v in op.views]
    for position, view in {
        v.buffer.position: v for v in views if v.buffer.space == "argument"
    }.items():
        if position not in plan.by_value:
            address = frame.argument(view).cast("ptrtoint", I64)
            with b.when((address & (view.dtype.size - 1)).differs(0)):
                frame.pointers.store(position)
                b.give(MISALIGNED)


class _Launches(Entry):
    frame: HostFrame

    def __init__(self, frame: HostFrame, kernels: Value, device: Module) -> None:
        super().__init__(frame)
        assert isinstance(frame.plan.target, Gpu)
        self.kernels, self.device, self.gpu = kernels, device, frame.plan.target

    def launch(self, stage: Stage, pointers: Value) -> None:
        self.frame.pointers = pointers
        if isinstance(gemm := stage.operations[0], Gemm):
            self._multiply(gemm)
            return
        parts = divide(self.frame, stage, self.gpu.processors * self.gpu.tasks_per_thread, 1)
        with self._kernel(product(parts), stage.threads) as frame:
            b, scope = frame.b, Scope(frame, self._on_chip(frame.b, stage))
            task, parts = special_register(b, "ctaid.x"), list(map(frame.receive, parts))
            for _, _, operations in walk(scope, stage, task, parts):
                for operation in operations:
                    if isinstance(operation, Nest):
                        _EMITTERS.get(type(operation.body), Threads)(
                            scope, operation, stage.threads
                        ).emit()
                    else:
                        b.call("llvm.nvvm.barrier0", VOID)

    def guard(self, guard: Guard) -> None:
        with self._kernel(1, 1) as frame:
            index, is_bad = worst_index(frame, guard)
            with frame.b.when(is_bad):
                frame.report(index, frame.size(guard.limit))

    @contextmanager
    def _kernel(self, blocks: Index, threads: int) -> Iterator[DeviceFrame]:
        """Launch the kernel that is emitted within."""
        b, number = self.b, self.stages
        self.stages += 1
        with self.device.function(f"{KERNEL_PREFIX}{number}", VOID, [], threads=threads) as inner:
            yield (frame := DeviceFrame(inner, self.frame))

        values, addresses = (b.reserve(WORD * len(frame.passed)) for _ in range(2))
        for n, value in enumerate(frame.passed):
            (values + WORD * n).store(value)
            (addresses + WORD * n).store(values + WORD * n)
        shape = [b.c_int(n) for n in (blocks, 1, 1, threads, 1, 1, 0)]
        handle, nothing = (self.kernels + WORD * number).load(POINTER), b.constant(POINTER, 0)
        _call(b, "cuLaunchKernel", handle, *shape, self.frame.queued(STREAM), addresses, nothing)

    def _on_chip(self, b: Builder, stage: Stage) -> dict[object, Value]:
        """The address of each buffer in shared memory, and of each that LLVM turns into registers."""
        buffers = dict.fromkeys(view.buffer for op in stage.operations for view in op.views)
        found: dict[object, Value] = {
            buffer: b.reserve(expected(buffer.size))
            for buffer in buffers
            if buffer.space == "private"
        }
        if stage.local_bytes:
            name = f"@shared{self.stages}"
            self.device.definitions.append(
                f"{name} = internal addrspace(3) global [{stage.local_bytes} x i8] undef, align 16"
            )
            start = b.emit(POINTER, f"addrspacecast ptr addrspace(3) {name} to ptr")
            found |= {buffer: start + offset for buffer, offset in stage.offsets.items()}
        return found

    def _multiply(self, gemm: Gemm) -> None:
        b, frame = self.b, self.frame
        *views, workspace = gemm.views
        scope, is_double = Scope(frame, {}), views[0].dtype.real.size == 8
        result, left, right = (
            (
                scope.address(view).pointer,
                b.c_int(_CUDA_TYPES[view.dtype.name]),
                frame.size(matrices.column_stride) // view.dtype.size,
                frame.size(matrices.batch_stride) // view.dtype.size,
            )
            for view, matrices in zip(views, gemm.matrices, strict=True)
        )
        alpha, beta = (
            b.table(F64 if is_double else F32, [value, 0]) for value in (1, int(gemm.adds))
        )
        is_single = views[1].dtype.real.size == 4
        compute = _COMPUTE_TF32 if self.gpu.tf32 and is_single else _COMPUTE_32F

        spare = scope.address(workspace).pointer.aligned(_WORKSPACE_ALIGNMENT)
        handle = b.reserve(WORD)
        room = expected(workspace.buffer.size) - _WORKSPACE_ALIGNMENT
        _call(b, "take_cublas", handle, frame.queued(STREAM), spare, room, errors=CUBLAS_ERRORS)
        status = b.call(
            IMPORT_PREFIX + "cublasGemmStridedBatchedEx_64",
            I32,
            handle.load(POINTER),
            *(b.c_int(int(matrices.transposed)) for matrices in gemm.matrices[1:]),
            *map(frame.size, (gemm.rows, gemm.columns, gemm.depth)),
            *(alpha, *left, *right, beta, *result),
            frame.size(gemm.batch),
            b.c_int(_COMPUTE_64F if is_double else compute),
            b.c_int(_DEFAULT_ALGORITHM),
        )
        _call(b, "return_cublas", status, errors=CUBLAS_ERRORS)

"""Hardware as data, and the tuning constants that go with it."""

from __future__ import annotations

from dataclasses import dataclass

from einfuse.dtypes import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    """A processor. Times are in cycles of one core, and sizes in bytes."""

    name: str
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    converts_half: bool = True
    """Whether an instruction converts between float16 and float32."""

    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 16 << 20
    l2_cycles_per_byte: float = 1 / 64
    l3_cycles_per_byte: float = 1 / 11
    memory_cycles_per_byte: float = 1 / 6
    add_latency: int = 4

    shuffle_bytes: int = 16
    """Shuffles within a piece of this size are cheap; those between pieces are not."""
    max_lanes: int = 16
    """More lanes speed up narrow integers, but their transposes take long to compile."""
    prefetch_streams: int = 8
    """How many runs of memory the prefetcher can follow at once."""
    run_start_bytes: int = 256
    """Starting on a new run of memory takes as long as reading this much of one."""
    unroll_budget: int = 96
    """Multiply-adds in one unrolled tile. More saves loop overhead and costs compile time."""
    sparse_unroll_budget: int = 400
    """The same for a sparse constant. A larger one is read from tables, in a loop."""
    check_cycles: int = 4_000_000
    """Work between looks at whether the call has been interrupted."""
    task_cycles: int = 12_000
    """The least work that is worth handing to another thread."""
    handoff_cycles: int = 2500
    """Handing tasks to other threads and waiting for the last."""
    tasks_per_thread: int = 8
    """More tasks even out busy cores, and repeat what each task sets up."""
    single_sum_terms: int = 512
    """Terms in one block of a single-precision sum. Fewer are more accurate and slower."""

    def lanes(self, dtype: DType) -> int:
        """Elements in one vector. A complex vector is two registers, one for each part."""
        return min(self.vector_bytes // dtype.real.size, self.max_lanes)

    def piece(self, dtype: DType) -> int:
        """The side of the squares that a transpose is built from."""
        return min(self.shuffle_bytes // dtype.real.size, 4)


_X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", _X86, "x86-64-v4", "", 64, 32, l2_bytes=1 << 20),
        Target("avx2", _X86, "x86-64-v3", "", 32, 16),
        Target("sse2", _X86, "x86-64", "", 16, 16, converts_half=False),
        Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32, l1_bytes=64 << 10),
    )
}


WARP = 32


@dataclass(frozen=True, kw_only=True)
class Gpu(Target):
    """A CUDA device. Times are in cycles of one of its multiprocessors."""

    capability: int
    processors: int
    double_cycles: float
    """For one warp's double-precision multiply-add. Any other instruction takes a quarter."""
    resident_bytes: int
    """Shared memory for all the blocks on one multiprocessor."""
    cache_bytes: int
    memory_bytes: int = 16 << 30
    is_present: bool = False
    """Whether code for it can be loaded in this process."""
    tf32: bool = False

    shared_bytes: int = 48 << 10
    """For one block. Every device allows this much without being asked."""
    block_threads: int = 256
    """So few can always be launched, however many registers each needs."""
    resident_threads: int = 2048
    resident_blocks: int = 32
    resident_registers: int = 1 << 16
    launch_cycles: int = 4000
    memory_latency: int = 600
    shared_latency: int = 30
    problem_budget: int = 1500
    """Multiply-adds in a problem that one thread does whole, unrolled."""
    workspace_bytes: int = 32 << 20
    """For cuBLAS, which would otherwise allocate."""


def make_gpu(
    capability: int, processors: int, double_ratio: int, resident_kib: int, cache_mib: int
) -> Gpu:
    # The driver compiles PTX for any later device, and nothing here needs more than sm_90.
    ptx = max(known for known in (70, 75, 80, 86, 89, 90) if known <= capability)
    return Gpu(
        f"sm_{capability}",
        "nvptx64-nvidia-cuda",
        f"sm_{ptx}",
        "",
        vector_bytes=256,
        registers=128,
        max_lanes=64,
        l2_bytes=0,
        l3_cycles_per_byte=1 / 32,
        memory_cycles_per_byte=1 / 12,
        prefetch_streams=0,
        unroll_budget=128,
        sparse_unroll_budget=1500,
        tasks_per_thread=32,
        capability=capability,
        processors=processors,
        double_cycles=double_ratio / 4,
        resident_bytes=resident_kib << 10,
        cache_bytes=cache_mib << 20,
    )


GPUS = {
    gpu.name: gpu
    for gpu in (
        make_gpu(70, 80, 2, 96, 6),
        make_gpu(75, 40, 32, 64, 4),
        make_gpu(80, 108, 2, 164, 40),
        make_gpu(86, 84, 64, 100, 6),
        make_gpu(89, 128, 64, 100, 72),
        make_gpu(90, 132, 2, 228, 50),
        make_gpu(100, 148, 2, 228, 126),
        make_gpu(120, 170, 64, 100, 96),
    )
}
"""A typical device of each generation. A real one is asked for its own figures."""


@dataclass(frozen=True)
class Settings:
    """All that a Plan depends on besides the Program and its operands."""

    target: Target
    threads: int
    schedule: str | None = None
    """Use this schedule wherever it applies, whatever it costs."""
    memory_limit: int | None = None
    by_value: tuple[int, ...] = ()
    """For a GPU, the inputs that are single numbers on the host."""

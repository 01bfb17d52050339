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


@dataclass(frozen=True)
class Settings:
    """All that a Plan depends on besides the Program and its operands."""

    target: Target
    threads: int
    schedule: str | None = None
    """Use this schedule wherever it applies, whatever it costs."""
    memory_limit: int | None = None

"""A Plan: the loops that compute a Program, with every choice made.

A Plan is a sequence of stages. A stage walks over blocks of some labels, on many threads, and for
each block runs a few operations whose intermediates stay in that thread's scratch. On a CPU there are two
operations, `Nest` and `Transpose`, and every schedule is an arrangement of them.

On a GPU a stage is a kernel. Blocks of threads take the place of threads, with shared memory for
their scratch, and the threads of a block divide each nest between them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from einfuse.dtypes import DType
from einfuse.planning.bodies import Body
from einfuse.planning.sizes import Known, Size, round_up
from einfuse.planning.target import CACHE_LINE, Target
from einfuse.program.graph import Label, Labels

STREAMED_BYTES = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """An argument of the kernel, an intermediate that all tasks share, or one block of one.

    A private one is the part of a block that one thread of a GPU keeps in registers.
    """

    space: Literal["argument", "shared", "local", "private"]
    position: int = 0
    """For an argument, which one."""
    size: Size = 0


@dataclass(frozen=True, eq=False)
class View:
    """Elements of a buffer, by label. A local buffer is indexed from the start of the block."""

    buffer: Buffer
    dtype: DType
    strides: dict[Label, Size]
    imaginary: Size | None = None
    """Bytes from a real part to its imaginary part, where they are not side by side."""
    part_stride: Size = 0
    """For partial sums, bytes from those of one part of the split loop to those of the next."""
    offset: Size = 0

    @property
    def unit(self) -> int:
        """The stride at which elements can be loaded as a vector."""
        return self.dtype.size if self.imaginary is None else self.dtype.real.size


@dataclass(frozen=True)
class Axis:
    """A loop of an operation, over one or more merged labels."""

    extent: Size
    strides: tuple[Size, ...]
    """For each view of the operation."""
    scaled_by: Label | None = None
    """A blocked label whose last block may be short. Its length multiplies `extent`."""
    unroll: int = 1
    lanes: int = 0
    """Non-zero for the axis that vectors lie along. Then `unroll` counts vectors."""
    longest: int = 0
    """On a GPU, a bound on its length."""
    threads: int = 1
    """On a GPU, how many threads of a warp share this sum."""


@dataclass(frozen=True, eq=False)
class Nest:
    """`views[0] = reduction(body(views[1:]))`, one register tile of the result at a time."""

    dtype: DType
    views: tuple[View, ...]
    kept: tuple[Axis, ...]
    summed: tuple[Axis, ...]
    padded: tuple[bool, ...]
    """For each view, whether a whole vector may be touched where only part of one is left."""
    continues: Labels = ()
    """Blocked labels that are summed. After their first block, the result is added to."""

    body: Body = None
    reduction: str = "add"
    adds: bool = False
    """Whether the result is added to even on the first block."""
    bypasses_caches: bool = False
    """Whether to store straight to memory, wherever the result is aligned to `STREAMED_BYTES`."""

    @property
    def prefetches(self) -> bool:
        """Whether its tiles take long enough to have time for prefetching."""
        return bool(self.summed) or len(self.views) > 2 or self.body is not None


@dataclass(frozen=True)
class Transpose:
    """`views[0] = views[1]`, where the two are contiguous along different axes.

    One side moves whole vectors along the `wide` axis, and the other moves pieces of vectors along
    the `narrow` axis. Both are positions in `axes`, and their `unroll` is the size of a step.
    """

    dtype: DType
    views: tuple[View, View]
    axes: tuple[Axis, ...]
    wide: int
    narrow: int
    whole_side: int


@dataclass(frozen=True)
class Barrier:
    """The threads of a block wait for each other."""

    views: tuple[View, ...] = ()


class Matrices(NamedTuple):
    """Some matrices as BLAS reads them: by columns. Strides are in bytes."""

    transposed: bool
    column_stride: Size
    batch_stride: Size


@dataclass(frozen=True)
class Gemm:
    """`views[0] = views[1] @ views[2]`, by cuBLAS. The last view is its workspace."""

    views: tuple[View, ...]
    matrices: tuple[Matrices, ...]
    rows: Size
    columns: Size
    depth: Size
    batch: Size
    adds: bool


type Operation = Nest | Transpose | Barrier | Gemm


@dataclass(frozen=True)
class Loop:
    """A walk over a label, a block at a time."""

    label: Label
    extent: Size
    block: int
    max_parts: int | None
    """Into how many parts threads may divide it; None for as many as there is work for."""
    splits_sum: bool = False
    """It always has `max_parts` parts, and each makes partial sums for the next stage to merge."""


@dataclass(frozen=True)
class Prefetch:
    """The next block of a view, cut into chunks of `lines` cache lines for tiles to ask for."""

    PACE = 1 << 16

    view: View
    depth: int
    """The view moves on with each pass of the last of this many loops."""
    hosts: tuple[Nest, ...]
    """The nests whose tiles ask for it."""
    axes: tuple[tuple[int, Size], ...]
    """The count and the stride of the chunks along each axis, innermost first."""
    lines: int
    repeats: int
    """Chunks that one tile asks for."""
    pace: int
    """Chunks that `PACE` tiles get through."""


@dataclass(frozen=True)
class Level:
    """What runs at one depth of a stage's loops, before and after the loops within."""

    before: tuple[Operation, ...]
    after: tuple[Operation, ...]


@dataclass(frozen=True)
class Stage:
    """Nested loops, outermost first. `levels[d]` runs inside the first `d` of them."""

    schedule: str
    steps: tuple[str, ...]
    loops: tuple[Loop, ...]
    levels: tuple[Level, ...]
    prefetches: tuple[Prefetch, ...]
    offsets: dict[Buffer, int]
    """Where each local buffer lies in a thread's scratch."""
    local_bytes: int
    blocks_per_task: int
    """The fewest innermost blocks that are worth a task."""
    blocks_per_check: int
    """How many to run between looks at whether the call has been interrupted."""
    threads: int = 1
    """On a GPU, those of one block."""

    @property
    def operations(self) -> list[Operation]:
        """In the order that they first run."""
        way_in = [operation for level in self.levels for operation in level.before]
        return way_in + [operation for level in self.levels[::-1] for operation in level.after]


@dataclass(frozen=True)
class Guard:
    """Fails the call unless the one element of a view, the largest of some indices, is in range."""

    largest: View
    limit: Size
    is_zigzag: bool
    """Whether it is the index's place in 0, -1, 1, -2 and so on."""


@dataclass(frozen=True)
class Repeat:
    """Runs some items for each slice of a label, with each argument moved on by its stride."""

    name: str
    count: int
    strides: dict[int, Size]
    items: tuple[Item, ...]


type Item = Stage | Guard | Repeat


def all_stages(items: Sequence[Item]) -> list[Stage]:
    nested = [
        all_stages(i.items) if isinstance(i, Repeat) else [i]
        for i in items
        if not isinstance(i, Guard)
    ]
    return [stage for stages in nested for stage in stages]


@dataclass(frozen=True)
class Requirements:
    """What a caller must check and provide. It is all that is kept of a Plan beside its code."""

    ranges: tuple[tuple[Size, int, int], ...]
    """The Plan is right only while each of these sizes lies between its two bounds."""
    slots: tuple[tuple[Size, ...], ...]
    """Pieces of shared scratch. Each must hold the largest of its sizes."""
    local_bytes: int
    """Scratch for one thread."""
    threads: int
    touched: tuple[int, ...]
    """The arguments whose memory is read or written."""

    def offsets(self, value: Callable[[Size], int]) -> list[int]:
        """Where in the scratch each slot starts, then the threads' own, and then where it ends."""
        found = [0]
        for slot in self.slots:
            found.append(found[-1] + round_up(max(map(value, slot)), CACHE_LINE))
        return [*found, found[-1] + self.local_bytes * self.threads]


@dataclass(frozen=True)
class Plan:
    target: Target
    items: tuple[Item, ...]
    by_value: tuple[int, ...]
    arguments: int
    symbols: int
    slot_of: dict[Buffer, int]
    requirements: Requirements
    names: dict[Label, str]
    flops: Size
    bytes_moved: Size
    known: Known = ()
    """What the code may take for granted, though no choice has."""

"""Dask's arrays. A contraction of them is lazy, and runs a kernel on each block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import isnan, prod
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import unify_chunks
from dask.array.utils import meta_from_array

from einfuse import dtypes
from einfuse.errors import OperandError, ShapeError
from einfuse.execute.frameworks import FOREIGN_RANK, NUMPY, Framework, as_readable, framework_of
from einfuse.execute.pieces import Piece
from einfuse.execute.site import COPY, Site, check_out_shape
from einfuse.planning.network import Network, lone_contraction
from einfuse.program.graph import Input, Label

REPEATED_WORK = 1.5
"""Up to this factor, repeating work in each block is better than passing intermediates around."""


class Dask(Framework):
    name = "Dask"
    rank = FOREIGN_RANK

    def intercept(self, site: Site, operands: Sequence[Any], out: Any) -> Any:
        if not any(isinstance(operand, da.Array) for operand in operands):
            return None
        if out is not None:
            framework_of(out).writable(out)
        values = [_unread(operand, f"operand {n}") for n, operand in enumerate(operands)]
        program = site.recorded_program(self.promotion, operands, values, out)
        if lone_contraction(program) is None:
            return None
        network = Network.of(program, [value.shape for value in values])
        assert network is not None
        result = _contract(network, list(map(da.asarray, values)), site.options.memory_limit)
        result = result.astype(network.dtype.numpy)
        if out is None:
            return result
        check_out_shape(out.shape, result.shape)
        return COPY((result.compute(),), out)

    def describe(self, operand: Any, subject: str) -> Input:
        if any(map(isnan, operand.shape)):
            raise ShapeError(f"{subject} has chunks of unknown size; call compute_chunk_sizes()")
        return Input(dtypes.named(dtypes.numpy_name(operand.dtype), subject), operand.ndim)

    def writable(self, out: Any) -> Any:
        raise OperandError("a Dask array cannot be written to; use the result, and leave out out=")


def _unread(operand: Any, subject: str) -> Any:
    """What is stored in chunks, such as an h5py dataset or a Zarr array, is left for the workers."""
    is_stored = framework_of(operand) is NUMPY and hasattr(operand, "chunks")
    if is_stored or isinstance(operand, da.Array):
        return da.asarray(operand)
    return as_readable(operand, subject)


def _contract(network: Network, arrays: Sequence[Any], memory_limit: int | None) -> Any:
    chunks, arrays = unify_chunks(*_interleaved(arrays, network), warn=False)
    # Dask does not compare the axes of a diagonal, if all the operands are alike.
    arrays = [
        x.rechunk(tuple(map(chunks.get, term)))
        for x, term in zip(arrays, network.terms, strict=True)
    ]
    parts = {label: len(sizes) for label, sizes in chunks.items()}
    if len(arrays) <= 2 or network.work(parts) <= REPEATED_WORK * network.work({}):
        return _blockwise(network, arrays, parts, memory_limit)
    tensors, terms = list(arrays), list(network.terms)
    for one, other, kept, _ in network.pairs:
        pair = (terms[one], terms[other])
        sparse = tuple([n for n, operand in enumerate((one, other)) if operand in network.sparse])
        step = replace(network, terms=pair, output=kept, path=None, sparse=sparse)
        tensors.append(_contract(step, [tensors[one], tensors[other]], memory_limit))
        terms.append(kept)
    return tensors[-1]


def _blockwise(
    network: Network, arrays: Sequence[Any], parts: dict[Label, int], memory_limit: int | None
) -> Any:
    """Each summed label stays as an axis, with an element for each chunk, until a tree adds those."""
    summed = [label for label in parts if label not in network.output]
    labels, dtype = (*network.output, *summed), network.dtype.arithmetic.numpy
    shares = da.blockwise(
        _share,
        labels,
        *_interleaved(arrays, network),
        piece=Piece.of(network, prod(parts.values()), memory_limit),
        summed=len(summed),
        token="einfuse",
        adjust_chunks=dict.fromkeys(summed, 1),
        align_arrays=False,
        meta=np.empty([0] * len(labels), dtype, like=meta_from_array(arrays[0])),
    )
    shares = shares[(..., *[slice(None) if parts[label] > 1 else 0 for label in summed])]
    axes = tuple(range(len(network.output), shares.ndim))
    return shares.sum(axes, dtype) if axes else shares


def _share(*blocks: Any, piece: Piece, summed: int) -> Any:
    return piece(*blocks)[(..., *[np.newaxis] * summed)]


def _interleaved(arrays: Sequence[Any], network: Network) -> list[Any]:
    return [item for pair in zip(arrays, network.terms, strict=True) for item in pair]


FRAMEWORK = Dask()

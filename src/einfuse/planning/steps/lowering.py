"""Lowers a Program to steps. A product may still have any number of factors afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import singledispatchmethod
from itertools import chain, combinations, count
from typing import Any

from einfuse.dtypes import SIGNED, UNSIGNED, DType
from einfuse.planning.bodies import Apply, Body, Constant, Elimination, Lookup
from einfuse.planning.plan import Buffer
from einfuse.planning.signature import Signature
from einfuse.planning.sizes import Size, expected, product
from einfuse.planning.steps.references import Array, Reference, total
from einfuse.planning.steps.step import Space, Step, Value, stored
from einfuse.program import graph
from einfuse.program.graph import EVERYTHING, Label, Program
from einfuse.program.terms import are_apart

type AxisLabels = Sequence[Label | None]
"""The label of each axis of a node; None where its size is 1."""
type Access = tuple[Reference, AxisLabels]

_WORDS = (SIGNED[8],) * 2
_SIGN = Apply("negative", _WORDS[:1], (Apply("less", _WORDS, (0, Constant(SIGNED[8], 0))),))
_ZIGZAG = Apply("bitwise_xor", _WORDS, (Apply("add", _WORDS, (0, 0)), _SIGN))
"""Numbers the indices 0, -1, 1, -2 and so on, so that those in range at either end come first."""


def lower(program: Program, signature: Signature, space: Space) -> list[Step]:
    return _Lowering(program, signature, space).run()


class _Lowering:
    """Each dimension has a few labels of its own, which every node uses again.

    So the steps that share a batch share its label, and that is all that fusion has to look for.
    """

    def __init__(self, program: Program, signature: Signature, space: Space) -> None:
        self.program, self.signature, self.space = program, signature, space
        self.details: dict[int, Any] = dict(signature.details)
        self.steps: list[Step] = []
        self.references: dict[int, Reference] = {}
        self.destinations: dict[int, Reference] = {}
        """For a node with one reader, the place where that reader would have copied it to."""
        self.labels: dict[int, list[Label]] = {}
        self.networks: dict[object, dict[int, Label]] = {}
        self.checked: dict[object, Value] = {}
        self.largest: dict[object, Reference] = {}

    def run(self) -> list[Step]:
        program, inputs = self.program, len(self.program.inputs)
        needed = sorted(program.needed)
        self.readers = Counter(n for index in needed for n in program.nodes[index].operands)
        self.readers.update(program.results)
        arguments = [
            self._argument(n, node) for n, node in enumerate((*range(inputs), *program.results))
        ]
        self.references.update(enumerate(arguments[:inputs]))
        for result, argument in zip(program.results, arguments[inputs:], strict=True):
            self._offer(result, argument)
        for index in reversed(needed):
            self._forward_destination(index)
        for index in needed[sum(index < inputs for index in needed) :]:
            self.references[index] = self._lower(program.nodes[index], index)
        for result, argument in zip(program.results, arguments[inputs:], strict=True):
            self._copy(result, argument)
        return self.steps

    # Shapes and labels

    def extents(self, node: int) -> list[Size]:
        return [self.signature.extents[dimension] for dimension in self.signature.axes[node]]

    def _label(self, dimension: int, taken: Sequence[Label | None], name: str = "") -> Label:
        """A label of the dimension that is not taken."""
        own = self.labels.setdefault(dimension, [])
        if free := [label for label in own if label not in taken]:
            return free[0]
        own.append(self._fresh(self.signature.extents[dimension], name))
        return own[-1]

    def _fresh(self, extent: Size, name: str = "") -> Label:
        used = set(self.space.names.values())
        if not name or name.startswith("axis") or name in used:
            name = next(f"x{n}" for n in count(len(used)) if f"x{n}" not in used)
        return self.space.add(name, extent)

    def _choose_labels(
        self, nodes: Sequence[int], terms: Sequence[Sequence[int]], names: Sequence[str] = ()
    ) -> list[AxisLabels]:
        """Labels for the axes of some nodes, as far as possible those that their arrays have."""
        axes = [
            (node, axis, name, dimension)
            for node, term in zip(nodes, terms, strict=True)
            for axis, (name, dimension) in enumerate(
                zip(term, self.signature.axes[node], strict=True)
            )
            if dimension
        ]
        # The gradients of one contraction use the same labels, so that they can share steps.
        network = (tuple(names), *sorted(map(tuple, terms)), *sorted({axis[2:] for axis in axes}))
        chosen = self.networks.setdefault(network, {}) if len(nodes) > 3 else {}
        for node, axis, name, dimension in axes:
            reference = self.references.get(node) or self.destinations.get(node)
            if name not in chosen and reference is not None and reference.array.whole is not None:
                for label in reference.axes[axis]:
                    if label in self.labels.get(dimension, ()) and label not in chosen.values():
                        chosen[name] = label
        for _, _, name, dimension in axes:
            if name not in chosen:
                chosen[name] = self._label(
                    dimension, list(chosen.values()), names[name] if names else ""
                )
        return [
            [
                chosen[name] if d else None
                for name, d in zip(term, self.signature.axes[node], strict=True)
            ]
            for node, term in zip(nodes, terms, strict=True)
        ]

    def _own_labels(self, node: int) -> AxisLabels:
        return self._choose_labels([node], [range(self.program.nodes[node].rank)])[0]

    # Arrays

    def _argument(self, position: int, node: int) -> Reference:
        array = Array(self.signature.dtypes[position], Buffer("argument", position))
        return Reference(
            array, tuple(total([{0: step}]) for step in self.signature.strides[position]), {}
        )

    def _new_array(self, dtype: DType, labels: AxisLabels, **traits: bool) -> Reference:
        whole = Value(dtype, tuple(label for label in labels if label is not None), **traits)  # type: ignore[arg-type]
        return Reference(
            Array(dtype, whole=whole), tuple({} if n is None else {n: 1} for n in labels), {}
        )

    def _offer(self, node: int, destination: Reference) -> None:
        if self.readers[node] == 1:
            self.destinations[node] = destination

    def _forward_destination(self, index: int) -> None:
        node, destination = self.program.nodes[index], self.destinations.get(index)
        if isinstance(node, graph.Reshape) and destination is not None:
            if undone := self._undone(index, destination):
                self._offer(node.operands[0], undone)
        elif isinstance(node, graph.Assemble) and self._is_tiled(node, index):
            if destination is None:
                destination = self._new_array(node.dtype, self._own_labels(index), in_pieces=True)
            self.destinations[index] = destination
            for piece, window, starts in zip(
                node.operands, node.windows, self.details[index], strict=True
            ):
                self._offer(piece, destination.sliced(window, starts))

    def _undone(self, index: int, reference: Reference) -> Reference | None:
        """Where a reshape's operand would have to be, for its result to be here."""
        runs, (source,) = (
            [run[::-1] for run in self.details[index]],
            self.program.nodes[index].operands,
        )
        return reference.reshaped(runs, self.extents(index), self.extents(source))

    def _is_tiled(self, node: graph.Assemble, index: int) -> bool:
        """Whether the pieces cover each element once, so that they can be written in any order."""
        covered = total({0: product(self.extents(piece))} for piece in node.operands).get(0, 0)
        apart = len(node.windows) <= 512 and all(
            are_apart(*pair) for pair in combinations(node.windows, 2)
        )
        return apart and covered == product(self.extents(index))

    def _result(self, index: int, labels: AxisLabels) -> Reference:
        return self.destinations.get(index) or self._new_array(
            self.program.nodes[index].dtype, labels
        )

    def _accumulator(self, index: int, labels: AxisLabels, **traits: bool) -> Reference:
        """Where to make a node that is written more than once."""
        dtype, offered = self.program.nodes[index].dtype, self.destinations.get(index)
        if offered is not None and offered.array.buffer and offered.array.dtype == dtype.arithmetic:
            return offered
        return self._new_array(dtype, labels, in_pieces=True, **traits)

    # Steps

    def _emit(
        self,
        dtype: DType,
        result: Access,
        factors: Sequence[Access],
        body: Body = None,
        **options: Any,
    ) -> None:
        accesses = (result, *factors)
        moves = [reference.moves_by_label(labels) for reference, labels in accesses]
        empty = {label for own in moves for label in own if self.space.sizes[label] == 0}
        if empty:
            # With an empty table the indices' check has failed, so a lookup is never reached.
            if not empty & moves[0].keys() and not options.get("adds"):
                self._emit(dtype, result, [], Constant(dtype, 0))
            return
        for own in moves[1:]:
            # A broadcast label is dropped, unless its terms would then not be counted.
            for label in [label for label, step in own.items() if not step]:
                if any(label in other for other in moves if other is not own):
                    del own[label]
        values = [reference.value(own) for (reference, _), own in zip(accesses, moves, strict=True)]
        step = Step(dtype, values[0], tuple(values[1:]), body, **options)
        self.steps.append(_as_bits(step))

    def _copy(self, node: int, destination: Reference) -> None:
        if (source := self.references[node]) != destination:
            labels = self._own_labels(node)
            self._emit(self.program.nodes[node].dtype, (destination, labels), [(source, labels)])

    def _fill_with_zeros(self, dtype: DType, reference: Reference, labels: AxisLabels) -> None:
        self._emit(dtype, (reference, labels), [], Constant(dtype, 0))

    @singledispatchmethod
    def _lower(self, node: graph.Node, index: int) -> Reference:
        raise NotImplementedError(node)

    @_lower.register
    def _(self, node: graph.Literal, index: int) -> Reference:
        counted: Size = product(self.extents(source)[axis] for source, axis in node.counted)
        scalar = self._new_array(node.dtype, [])
        self._emit(node.dtype, (scalar, []), [], Constant(node.dtype, node.value, counted))
        return scalar._replace(axes=({},) * node.rank)

    @_lower.register
    def _(self, node: graph.Contraction, index: int) -> Reference:
        *terms, output = self._choose_labels(
            (*node.operands, index), (*node.terms, node.output), node.names
        )
        factors = [(self.references[n], term) for n, term in zip(node.operands, terms, strict=True)]
        kept = [label for label in output if label is not None]
        is_diagonal = len(set(kept)) < len(kept)
        if (
            len(factors) == 1
            and not is_diagonal
            and self.program.nodes[node.operands[0]].dtype == node.dtype
        ):
            source = factors[0][0]
            if (moves := source.moves_by_label(terms[0])).keys() <= set(kept):
                return source._replace(
                    axes=tuple({} if n is None else moves.get(n, {}) for n in output)
                )
        if is_diagonal:
            # With labels of their own, the zeros cannot be fused with the diagonal, and so follow it.
            everywhere = [None if e == 1 else self._fresh(e) for e in self.extents(index)]
            result = self._accumulator(index, everywhere)
            self._fill_with_zeros(node.dtype, result, everywhere)
        else:
            result = self._result(index, output)
        before = len(self.steps)
        numbered = zip(chain(*node.terms), chain(*terms), strict=True)
        summed = {n: label for n, label in numbered if label is not None and label not in kept}
        self._emit(
            node.dtype,
            (result, output),
            factors,
            reduction=node.reduction,
            path=node.path,
            sequence=tuple([summed[n] for n in sorted(summed)]) if node.in_order else (),
        )
        for step in self.steps[before:]:
            for operand, term, factor in zip(node.operands, terms, step.factors, strict=False):
                given = self.program.nodes[operand]
                if isinstance(given, graph.Input) and given.pattern is not None:
                    factor.pattern = given.pattern, tuple(term)
        return result

    @_lower.register
    def _(self, node: graph.Pointwise, index: int) -> Reference:
        nodes = (*node.operands, index)
        aligned = [range(node.rank - self.program.nodes[n].rank, node.rank) for n in nodes]
        *terms, output = self._choose_labels(nodes, aligned)
        body = Apply(node.operation, node.types, tuple(range(len(terms))), node.parameters)
        factors = [(self.references[n], term) for n, term in zip(node.operands, terms, strict=True)]
        result = self._result(index, output)
        self._emit(
            node.dtype, (result, output), factors, None if node.operation == "multiply" else body
        )
        return result

    @_lower.register
    def _(self, node: graph.Slice, index: int) -> Reference:
        return self.references[node.operands[0]].sliced(node.window, self.details[index])

    @_lower.register
    def _(self, node: graph.Reshape, index: int) -> Reference:
        (source,), runs = node.operands, self.details[index]
        before, after = self.extents(source), self.extents(index)
        if index in self.destinations and self.references[source] == self._undone(
            index, self.destinations[index]
        ):
            return self.destinations[index]
        if view := self.references[source].reshaped(runs, before, after):
            return view
        # Copy it to an array that has each run as one axis, and so can be split either way.
        labels = self._own_labels(source)
        flat = [
            labels[old[0]] if len(old) == 1 else self._fresh(product(before[axis] for axis in old))
            for old, _ in runs
        ]
        array = self._new_array(node.dtype, flat, in_pieces=True)
        sides = [
            array.reshaped([((n,), run[side]) for n, run in enumerate(runs)], (), extents)
            for side, extents in enumerate((before, after))
        ]
        assert sides[0] is not None
        assert sides[1] is not None
        self._copy(source, sides[0])
        return sides[1]

    @_lower.register
    def _(self, node: graph.Assemble, index: int) -> Reference:
        pieces = list(zip(node.operands, node.windows, self.details[index], node.adds, strict=True))
        if self._is_tiled(node, index):
            for piece, window, starts, _ in pieces:
                self._copy(piece, self.destinations[index].sliced(window, starts))
            return self.destinations[index]
        labels = self._own_labels(index)
        result = self._accumulator(index, labels)
        starts_whole = all(entry == EVERYTHING for entry in node.windows[0])
        if not starts_whole:
            self._fill_with_zeros(node.dtype, result, labels)
        for position, (piece, window, starts, adds) in enumerate(pieces):
            # Pieces overlap, so they can share a block only along axes that none of them cuts.
            outer = iter(labels)
            inherited = [(None if entry is None else next(outer), entry) for entry in window]
            kept = [pair for pair in inherited if not isinstance(pair[1], int)]
            own = [
                label if entry == EVERYTHING else None if extent == 1 else self._fresh(extent)
                for (label, entry), extent in zip(kept, self.extents(piece), strict=True)
            ]
            adds = adds and not (starts_whole and position == 0)
            self._emit(
                node.dtype,
                (result.sliced(window, starts), own),
                [(self.references[piece], own)],
                adds=adds,
            )
        return result

    @_lower.register
    def _(self, node: graph.Gather | graph.Scatter, index: int) -> Reference:
        other, indices = node.operands
        scatters = isinstance(node, graph.Scatter)
        table, rows = (index, other) if scatters else (other, index)
        labels, leading = self._own_labels(rows), self.program.nodes[indices].rank
        limit = self.extents(table)[node.batch]
        lookup = Lookup(self._fresh(limit), scatters, limit, node.wraps)
        table_labels = [*labels[: node.batch], lookup.label, *labels[leading:]]
        positions = self._in_memory(indices), labels[:leading]
        checked = self._check(indices, positions[0], lookup)
        sides: tuple[Access, Access]
        if scatters:
            result = self._accumulator(index, table_labels, in_memory=True)
            sides = (result, table_labels), (self.references[other], labels)
        else:
            result = self._result(index, labels)
            sides = (result, labels), (self._in_memory(table), table_labels)
        self._emit(node.dtype, sides[0], [sides[1], positions], lookup, after=checked)
        return result

    def _in_memory(self, node: int) -> Reference:
        if (whole := self.references[node].array.whole) is not None:
            whole.in_memory = True
        return self.references[node]

    def _check(self, indices: int, reference: Reference, lookup: Lookup) -> Value | None:
        """Read as unsigned, a negative index is a large one, so one maximum finds both faults."""
        key = (indices, lookup.limit, lookup.wraps)
        if key not in self.checked and 0 not in map(expected, self.extents(indices)):
            given = self.program.nodes[indices].dtype
            assert given in (SIGNED[4], SIGNED[8])
            dtype, body = (UNSIGNED[8], _ZIGZAG) if lookup.wraps else (UNSIGNED[given.size], None)
            largest = self._new_array(dtype, [], in_memory=True)
            source = reference, self._own_labels(indices)
            # One pass serves every limit.
            if (
                earlier := self.largest.setdefault((indices, lookup.wraps), largest)
            ) is not largest:
                source, body = (earlier, []), body and Apply("positive", (dtype,), (0,))
            self._emit(
                dtype, (largest, []), [source], body, reduction="maximum", limit=lookup.limit
            )
            self.checked[key] = self.steps[-1].result
        return self.checked.get(key)

    @_lower.register
    def _(self, node: graph.Invert, index: int) -> Reference:
        batch = self._own_labels(node.operands[0])[:-2]
        rows, columns, table_rows = (
            self._fresh(node.size) if node.size > 1 else None for _ in range(3)
        )
        sides = self._fresh(node.sides) if node.sides > 1 else None
        body = Elimination(
            replace(node, operands=(), rank=2),
            (rows, columns),
            (rows, sides),
            (table_rows, self._fresh(node.width)),
        )
        result = self._new_array(node.dtype, [*batch, *body.table])
        factors = [
            (self.references[operand], [*batch, *labels])
            for operand, labels in zip(node.operands, (body.matrix, body.sides), strict=False)
        ]
        self._emit(node.dtype, (result, [*batch, *body.table]), factors, body)
        return result


def _as_bits(step: Step) -> Step:
    """A copy between arguments moves bits, whatever they mean."""
    views = [value.view for value in (step.result, *step.factors)]
    is_copy = step.body is None and len(views) == 2 and not step.summed and not step.adds
    if (
        not is_copy
        or step.dtype.size not in UNSIGNED
        or any(not v or v.dtype != step.dtype for v in views)
    ):
        return step
    bits = UNSIGNED[step.dtype.size]
    result, source = (stored(replace(view, dtype=bits)) for view in views if view)
    return Step(bits, result, (source,))

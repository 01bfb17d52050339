"""Computes pending values, in one kernel where that is right and worth its compiling."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from einfuse import caches
from einfuse.execute.site import Site, results_of, site_of
from einfuse.tracing.tape import Tape, write_out
from einfuse.tracing.values import Value, cone

PATIENCE = 2, 8
"""How many Programs with one skeleton are compiled whole: for arguments of one shape, and for any."""
_SAVES_NOTHING = (
    "add",
    "subtract",
    "negative",
    "sum",
    "mean",
    "trace",
    "copy",
    "astype",
    "put",
    "roll",
    "tile",
)

_compiled_whole: dict[Hashable, set[Tape]] = {}
caches.on_clear.append(_compiled_whole.clear)


class Runner:
    def __init__(self, trace: Any) -> None:
        self.trace, self.options = trace, trace.options

    def compute(self, roots: Sequence[Value], checked: Sequence[Value]) -> None:
        """Settle some values, and run some that can fail. Nothing else that is pending may be in use."""
        if len(roots) > 1 and not _is_mutable(roots[0]) and (concrete := _concrete(roots)):
            self.compute(concrete, ())
            roots, checked = ([x for x in own if x.operands] for own in (roots, checked))
        if doubtful := [value for value in checked if value.outcome.has_doubt]:
            # `_ask_library` finds them from the roots.
            reached = set(cone(roots))
            roots = [*roots, *[x for x in doubtful if x.operands and x not in reached]]
        values = cone([*roots, *checked])
        tape, inputs = write_out(values, roots)
        cuts = tape.cuts or (tape.cuts_at_each_pass if self._keeps_changing(tape) else None)
        if cuts is None and (len(roots) <= 1 or _are_alike(roots)):
            self._launch(tape, inputs, roots)
            return
        needed = set(cone(roots))
        roots = [*roots, *[value for value in checked if value not in needed]]
        if cuts is None:
            self._in_groups(roots)
        else:
            self.trace.note(
                "the run of operations is long"
                if tape.cuts
                else "a position or a count keeps changing"
            )
            self._in_pieces(values, roots, cuts)

    def compute_into(self, value: Value, out: Any) -> bool:
        """Write a value to real memory, and leave it pending. Says whether one kernel could."""
        tape, inputs = write_out(cone([value]), [value], in_order=False)
        if tape.cuts or self._keeps_changing(tape) or len(tape.program.results) > 1:
            return False
        self._store(tape, inputs, out)
        return True

    def launch(self, site: Site, operands: tuple[Any, ...]) -> Any:
        return site(operands)

    def store(self, site: Site, operands: tuple[Any, ...], out: Any) -> None:
        site(operands, out)

    def _keeps_changing(self, tape: Tape) -> bool:
        """Whether to stop compiling each new variant of a tape, and pass its integers to kernels instead."""
        if tape.skeleton is None or (origin := self.trace.origin()) is None:
            return False
        body, shapes = origin
        seen = [
            _compiled_whole.setdefault((body, tape.skeleton, *key), set()) for key in ([shapes], [])
        ]
        if tape in seen[1]:
            return False
        if any(len(tapes) >= most for tapes, most in zip(seen, PATIENCE, strict=True)):
            return True
        for tapes in seen:
            tapes.add(tape)
        return False

    def _site(self, tape: Tape) -> Site:
        if (site := tape.sites.get(self.options)) is None:
            site = site_of(tape.program)
            site = tape.sites[self.options] = (
                replace(site, options=self.options) if self.options else site
            )
        return site

    def _launch(self, tape: Tape, inputs: Sequence[Value], roots: Sequence[Value]) -> None:
        operands = tuple([value.array for value in inputs])
        results = results_of(tape.program, self.launch(self._site(tape), operands))
        if tape.has_doubt and results[-1]:
            self._ask_library(roots)
            return
        for root, result in zip(roots, results, strict=False):
            form = root.form
            assert form.dialect
            if form.is_tracked:
                self.trace.scope_of(form.dialect).note_launch(operands, result)
                self.trace.has_saved = True
            result = form.dialect.adopt(result, form)
            if order := form.axis_order:
                result = form.dialect.permuted(
                    result, [order.index(axis) for axis in range(len(order))]
                )
            root.settle(result)

    def _ask_library(self, roots: Sequence[Value]) -> None:
        """Start again, with the library making each call that a kernel can be in doubt of."""
        for value in cone(roots):
            if value.outcome.has_doubt:
                for operand in value.operands:
                    if operand.operands:
                        self._together([operand])
                assert value.form.dialect
                result = value.redo(*[operand.array for operand in value.operands])
                value.settle(value.form.dialect.adopt(result, value.form))
        if rest := [root for root in roots if root.operands]:
            self._together(rest)

    def _store(self, tape: Tape, inputs: Sequence[Value], out: Any) -> None:
        """The value needs no gradient, though it may come from some that do."""
        tracked = next((x.form.dialect for x in inputs if x.form.is_tracked), None)
        with tracked.recording(False) if tracked else nullcontext():
            self.store(self._site(tape), tuple([x.array for x in inputs]), out)

    def _together(self, roots: Sequence[Value]) -> None:
        self._launch(*write_out(cone(roots), roots), roots)

    def _in_groups(self, roots: Sequence[Value]) -> None:
        """Results go to their own libraries and devices, and have the graph that plain code gives them.

        So a gradient reaches one result from another that was computed from it, and two results share
        a node only if they would share something that a backward pass frees.
        """
        group: list[Value] = []
        saved: set[Value] = set()
        for root in sorted(roots, key=lambda root: root.serial):
            own = _graph_of(root)
            joins = (
                not own
                or not any([x.form.is_tracked for x in group])
                or (own & saved and own.isdisjoint(group) and _sources([root]) == _sources(group))
            )
            is_view = root.outcome.is_view and _is_mutable(root)
            if group and (is_view or not joins or _home(root) != _home(group[0])):
                self._together(group)
                group, saved = [], set()
            if is_view:
                self._redo(root)
            else:
                group.append(root)
                saved |= {
                    x
                    for x in own
                    if x.operands
                    and x.outcome.role == "value"
                    and x.outcome.name not in _SAVES_NOTHING
                }
        if group:
            self._together(group)

    def _redo(self, value: Value) -> None:
        if unsettled := [operand for operand in value.operands if operand.operands]:
            self._in_groups(unsettled)
        value.settle(value.redo(*[operand.array for operand in value.operands]))

    def _in_pieces(
        self, values: Sequence[Value], roots: Sequence[Value], cuts: Sequence[int]
    ) -> None:
        """Windows, joins and puts are made on real memory, so that no kernel holds their integers."""
        last_use = {x: n for n, value in enumerate(values) for x in value.operands if x.operands}
        last_use |= dict.fromkeys(roots, len(values))
        ends, waiting, held = set(cuts), list[Value](), list[Value]()

        def settle(position: int, but: Value | None = None) -> None:
            """Compute those that are waiting and will be used from this position on."""
            if needed := [x for x in waiting if last_use[x] >= position and x is not but]:
                (self._together if len(needed) == 1 or _are_alike(needed) else self._in_groups)(
                    needed
                )
            held.extend(needed)
            waiting.clear()

        for n, value in enumerate(values):
            if n in ends:
                settle(n)
            if not waiting:
                for spent in [x for x in held if last_use[x] < n]:
                    spent.array = None
                held[:] = [x for x in held if last_use[x] >= n]
            role, is_ready = value.outcome.role, not any([x.operands for x in value.operands])
            if role == "put" and not value.form.is_tracked and _is_mutable(value):
                old, new = value.operands
                settle(n, but=new if last_use.get(new) == n and new is not old else None)
                self._write(value.redo(old.array), new)
                value.settle(old.array)
            elif role in ("window", "join") or (
                role == "view" and (is_ready or last_use[value] == len(values))
            ):
                if not is_ready:
                    settle(n)
                self._redo(value)
            else:
                waiting.append(value)
                continue
            held.append(value)
        settle(len(values))

    def _write(self, target: Any, value: Value) -> None:
        if value.operands and value.form.shape == tuple(target.shape):
            tape, inputs = write_out(cone([value]), [value], in_order=False)
            if len(tape.program.results) == 1:
                self._store(tape, inputs, target)
                return
        if value.operands:
            self._together([value])
        # torch takes a number, but not the NumPy array that holds it for a kernel.
        is_number = value.form.dialect is None and not value.form.shape
        target[...] = value.array.item() if is_number else value.array


def _graph_of(root: Value) -> set[Value]:
    """The pending values that a gradient of the root passes through."""
    found = {root} if root.form.is_tracked else set()
    for value in reversed(cone(found)):
        if value in found:
            found.update([x for x in value.operands if x.operands and x.form.is_tracked])
    return found


def _sources(roots: Sequence[Value]) -> set[Value]:
    """The known values that their gradients reach. A backward pass visits, and frees, all that a node has."""
    inside = set().union(*map(_graph_of, roots))
    return {x for value in inside for x in value.operands if x.form.is_tracked} - inside


def _concrete(roots: Sequence[Value]) -> list[Value]:
    """Those that a transformation need not follow, if it must follow others."""
    abstract: set[Value] = set()
    for value in cone(roots):
        if any(
            x in abstract if x.operands else x.form.dialect and x.form.dialect.is_abstract(x.array)
            for x in value.operands
        ):
            abstract.add(value)
    return [root for root in roots if root not in abstract] if abstract else []


def _home(value: Value) -> Hashable:
    return value.form.dialect, value.form.device


def _is_mutable(value: Value) -> bool:
    return bool(value.form.dialect and value.form.dialect.is_mutable)


def _are_alike(roots: Sequence[Value]) -> bool:
    first = roots[0].form
    for root in roots:
        form = root.form
        if form.is_tracked or form.dialect is not first.dialect or form.device != first.device:
            return False
    return True

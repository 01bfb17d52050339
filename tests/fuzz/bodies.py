"""Makes random Python functions, as source text, and checks that `fuse` changes nothing that they do.

    python -m tests.fuzz.bodies --seed 1 --cases 20000

A function is written a statement at a time, and run as it is written. Beside that run are two shadows,
whose floats are nudged in opposite directions after each statement. A statement is kept only if the
shadows stay close, so rounding can flip no comparison or branch, and its effect has a known bound.
"""

import argparse
import re
import resource
import sys
from collections import Counter
from contextlib import nullcontext
from itertools import count
from math import prod
from random import Random
from time import monotonic

import jax
import numpy as np

import einfuse as ef
from tests.fuzz import interpreter
from tests.fuzz.arrays import ARRAYS, KINDS, Holder, memory, namespace, walk
from tests.fuzz.comparison import ROUNDINGS, Case, are_close, compiled, difference, quietly, shrunk
from tests.fuzz.statements import DTYPES, Proposer, guarded

SHARES = {"numpy": 45, "torch": 33, "tensor": 12, "standard": 8, "jax": 2}
"""JAX compiles each new operation, even when it runs plain."""
NUDGE = 8
"""Roundings. A pointwise function is off by one or two, and a sum by a few more."""
LARGEST_VALUE, MOST_ELEMENTS, MOST_BYTES = 2000, 40_000, 6 << 30
_NOISE = np.random.default_rng(0).uniform(-NUDGE, NUDGE, 2 * MOST_ELEMENTS)


class _World:
    """The variables of a function that is being written."""

    def __init__(self, library, lines, nudge):
        self.names, self.nudge, self._offsets = namespace(library), nudge, count(0, 37)
        self._given = {*self.names, "__builtins__", "xp", "i", "row"}
        for line in lines:
            self.run(line)

    def run(self, statement):
        exec(compiled(statement), self.names)
        self.items = {
            path: x
            for name, item in self.names.items()
            if name not in self._given
            for path, x in walk(item, name)
        }
        self.values = {
            path: memory(x)
            for path, x in self.items.items()
            if isinstance(x, (*ARRAYS, float, int, str))
        }
        if any(x.size > MOST_ELEMENTS or x.ndim > 5 for x in self.values.values()):
            raise MemoryError

    def shake(self):
        """Memory that cannot be written is replaced, if a variable holds it."""
        for path, x in self.values.items():
            if x.dtype.kind in "fc":
                start = next(self._offsets) % MOST_ELEMENTS
                factor = 1 + self.nudge * _NOISE[start : start + x.size].reshape(x.shape)
                item = self.items[path]
                if isinstance(item, np.generic | jax.Array):
                    if path in self.names and not getattr(item, "weak_type", False):
                        moved = (x * factor).astype(x.dtype)
                        self.names[path] = (
                            jax.device_put(moved) if isinstance(item, jax.Array) else moved[()]
                        )
                elif x.flags.writeable:
                    x *= factor


class _Writer:
    def __init__(self, seed, library):
        self.random = random = Random(seed)
        self.library = library or random.choices(list(SHARES), list(SHARES.values()))[0]
        is_jax = self.library == "jax"
        self.transform = random.choice(["", "", "jit", "grad"]) if is_jax else ""
        self.always_traces = random.random() < 0.8
        self.length = random.choice(
            [3, 4, 70, 1400] if not self.always_traces else [3] * 8 + [5, 70]
        )
        self.length = (
            random.choice([1400, 3000])
            if not self.always_traces and random.random() < 0.5
            else self.length
        )
        floats = (
            ["float32"] if is_jax else random.choice([["float64"]] * 2 + [["float32"], DTYPES[1:3]])
        )
        self.dtypes = floats * 5 + (["int32", "bool"] if is_jax else DTYPES[3:])
        if self.library == "torch":
            # Integers are promoted to its default type.
            floats = ["float32"]
        self.epsilon = max(float(np.finfo(name).eps) for name in floats)
        self.proposer = Proposer(random, self.library, self.dtypes)
        self.setup, self.arguments, self.statements, self._logged = [], [], ["log = []"], 0
        self._write_setup()
        if self.library == "standard":
            self.statements.append("xp = a0.__array_namespace__()")
        self._restart()

    def _write_setup(self):
        """Arguments and captured arrays are views of a few blocks of memory, m0 and so on."""
        random, n, blocks = self.random, self.length, {}
        shapes = [
            (n, 3),
            (n, 3),
            (n, 3),
            (3, 3),
            (3,),
            (n,),
            (n, 1),
            (2, n, 3),
            (3, n),
            (),
            (1,),
            (0, 3),
        ]
        tracks = self.library in ("torch", "tensor") and random.random() < 0.6

        def array():
            if blocks and random.random() < 0.25:
                name = random.choice(list(blocks))
            else:
                name, shape = (
                    f"m{len(blocks)}",
                    random.choice(shapes[: random.choice([6, len(shapes)])]),
                )
                dtype = random.choice(self.dtypes if blocks else self.dtypes[:1])
                text = f"new({random.randrange(100)}, {shape}, {dtype!r})"
                if tracks and dtype[0] in "fc" and random.random() < 0.6:
                    text = (
                        f"{text}.requires_grad_()"
                        if self.library == "torch"
                        else f"ef.variable({text})"
                    )
                blocks[name] = shape, dtype
                self.setup.append(f"{name} = {text}")
            shape, dtype = blocks[name]
            views = ["", "", ""] + [" * 1"] * (tracks and dtype[0] in "fc") * 2
            views += ["[1:, ...]", "[:-1, ...]", "[::2, ...]", "[...]"] * bool(
                shape and prod(shape)
            )
            views += ["[::-1, ...]"] * bool(shape and self.library != "torch") + [".mT"] * 3 * (
                len(shape) > 1
            )
            return name + random.choice(views)

        def add(name, text, *, is_passed):
            self.setup.append(f"{name} = {text}")
            (self.arguments.append if is_passed else self.proposer.captured.add)(name)

        for k in range(random.randint(1, 3)):
            add(f"a{k}", array(), is_passed=True)
        if random.random() < 0.35:
            add("c0", array(), is_passed=False)
        if random.random() < 0.1:
            self.proposer.captured.add("m0")
        if not self.transform:
            if random.random() < 0.2:
                add("items", f"[{array()}, {array()}]", is_passed=random.random() < 0.8)
            if random.random() < 0.15:
                add("table", f"{{'p': {array()}, 'q': {array()}}}", is_passed=random.random() < 0.8)
            if random.random() < 0.15:
                add("state", "Holder()", is_passed=random.random() < 0.5)
                self.setup.append(f"state.u = {array()}")

    def _restart(self):
        self.worlds = [
            _World(self.library, ["\n".join(self.setup)], sign * self.epsilon)
            for sign in (0, 1, -1)
        ]
        for statement in self.statements:
            self._run(statement)

    def _run(self, statement):
        """Says whether every value is still well conditioned."""
        exact, *shadows = self.worlds
        exact.run(statement)
        for shadow in shadows:
            shadow.shake()
            shadow.run(statement)
        for path, x in exact.values.items():
            if x.dtype.kind in "fc":
                is_coarse = np.finfo(x.dtype).eps > self.epsilon
                if is_coarse or not np.abs(x).max(initial=0) <= LARGEST_VALUE:
                    return False
            for shadow in shadows:
                if path not in shadow.values or not are_close(
                    x, shadow.values[path], ROUNDINGS * self.epsilon
                ):
                    return False
        return True

    def _look(self):
        proposer, exact = self.proposer, self.worlds[0]
        visible = {*self.arguments, *proposer.captured, "log"}
        items = {
            path: x
            for path, x in exact.items.items()
            if path[0] == "v" or path.partition("[")[0].partition(".")[0] in visible
        }
        proposer.arrays = {
            path: x for path, x in items.items() if isinstance(x, KINDS[self.library])
        }
        proposer.containers = {
            path: x
            for path, x in items.items()
            if path in visible and isinstance(x, list | dict | Holder)
        }

    def _add_statement(self):
        """Says whether the function can go on."""
        self._look()
        if not self.proposer.arrays:
            return False
        statement = self.proposer.statement()
        if self._is_beyond_the_rule(statement):
            return True
        self._logged = len(self.worlds[0].names["log"])
        before = _fingerprint(self.worlds[0])
        try:
            is_good = self._run(statement) and not ("try:" in statement and self._has_just_caught())
        except (AttributeError, NameError, SyntaxError, MemoryError, ef.CopyError):
            is_good = False
        except Exception as error:
            is_good = False
            if self.random.random() < 0.15 and not self._is_extension(statement, error):
                if self.random.random() < 0.25:
                    self.statements.append(statement)
                    return False
                self._restart()
                statement = guarded(statement)
                is_good = self._run(statement)
            elif "\n" not in statement and _fingerprint(self.worlds[0]) == before:
                return True
        if is_good:
            self.statements.append(statement)
        else:
            self._restart()
        return True

    def _is_beyond_the_rule(self, statement):
        """The first four are limits that the manual states."""
        earlier, real = "\n".join(self.statements), r"(?:c0|m0|items|table|state)\S*"
        index = re.search(rf"{real}\[(\w+)", statement)
        return (
            ("asarray" in earlier and re.search(" is |resize|writeable", statement))
            or re.search(f"{real} [!=]= ", statement)
            or ("requires_grad_(" in statement and re.search(r"\S= |\] = |_\(|out=", earlier))
            or (index and 0 in getattr(self.proposer.arrays.get(index[1]), "shape", ()))
            # These cancel exactly or not according to their rounding, which the shadows do not show.
            or re.search(r"cross\((\S+), \1[,)]|(\S+) /=? \2$", statement)
        )

    def _has_just_caught(self):
        """An error that was caught unseen may be one that a fused function is allowed to avoid."""
        return len(self.worlds[0].names["log"]) > self._logged

    def _is_extension(self, statement, error):
        """Whether it is one of the things that only a fused function allows."""
        if self.library == "jax" and re.search("immutable|cannot be written", str(error)):
            target = re.match(r"(a\d|c0)\[", statement)
            return not target or any(re.search(rf"{target[1]} \S+= ", x) for x in self.statements)
        if self.library == "torch" and ".transpose(" in statement:
            return True
        # A library refuses these for what a change in place might do to a gradient.
        return bool(re.search("modified inplace|by an inplace|through another view", str(error)))

    def case(self):
        wanted = len(self.statements) + self.random.choice([2, 3, 5, 8, 12, 16])
        for _ in range(4 * wanted):
            if len(self.statements) >= wanted or not self._add_statement():
                break
        names = [name for name in self.worlds[0].names if name[0] == "v" or name in self.arguments]
        results = [
            name for name in names if self.random.random() < (0.7 if name[0] == "v" else 0.2)
        ]
        statements = *self.statements, f"return {', '.join([*results, 'log'])}"
        return Case(
            self.library,
            tuple(self.setup),
            tuple(self.arguments),
            statements,
            self.epsilon,
            self.always_traces,
            self.random.random() < 0.25,
            self.transform,
        )


def _fingerprint(world):
    """Enough to tell that a statement which raised has changed nothing."""
    world.run("pass")
    return list(world.items), [x.tobytes() for x in world.values.values()]


def random_case(seed, library=None):
    with quietly(), interpreter.interpreting():
        return _Writer(seed, library).case()


def failure(case, *, compiles):
    """A report with the shortest function that shows a difference, or None if there is none."""
    with nullcontext() if compiles else interpreter.interpreting():
        if (found := difference(case)) is None:
            return None
        if difference(case) is None:
            return f"{case}\n{found}\nA second run shows no difference."
        case = shrunk(case)
        return f"{case}\n{difference(case)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=0, help="that of the first case")
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--library", choices=list(SHARES))
    parser.add_argument("--compile-every", type=int, default=20, help="the rest are interpreted")
    parser.add_argument("--seconds", type=float, default=float("inf"))
    options = parser.parse_args()
    # A random outer product can be enormous. Its MemoryError drops the statement.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    counts, failures, start = Counter(), 0, monotonic()
    for seed in range(options.seed, options.seed + options.cases):
        if monotonic() - start > options.seconds:
            break
        case, compiles = random_case(seed, options.library), seed % options.compile_every == 0
        counts[
            case.library, "compiled" if compiles or case.transform == "jit" else "interpreted"
        ] += 1
        if report := failure(case, compiles=compiles):
            failures += 1
            print(f"# seed {seed}\n{report}\n", flush=True)
        compiled.cache_clear()
    for (library, way), number in sorted(counts.items()):
        print(f"{library}, {way}: {number}")
    print(f"{failures} of {counts.total()} differ, in {monotonic() - start:.0f} s")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())

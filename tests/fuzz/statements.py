"""Proposes random statements about some arrays. Many make no sense, and are found out by running them."""

from functools import cache
from inspect import Parameter, signature
from math import prod
from textwrap import indent

import numpy as np

from einfuse.ops.table import spellings
from tests.fuzz import templates
from tests.fuzz.arrays import memory

MODULES = {"numpy": "np", "torch": "torch", "jax": "jnp", "tensor": "np", "standard": "xp"}
DTYPES = ["float64", "float64", "float32", "int64", "int32", "uint8", "bool", "complex128"]
_SYMBOLS = dict(
    zip(
        "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift lt le gt ge eq ne".split(),  # noqa: SIM905
        "+ - * / // % ** @ & | ^ << >> < <= > >= == !=".split(),  # noqa: SIM905
        strict=True,
    )
)
_UNARY = {"neg": "-{}", "pos": "+{}", "abs": "abs({})", "invert": "~{}"}


@cache
def _templates(library, *groups):
    return [
        text
        for names, texts in groups
        if not names or library in names
        for text in texts.split("; ")
    ]


@cache
def _spellings(library):
    """Each as the text before its arguments, or after its first."""
    prefix = {"jax": "numpy", "tensor": "numpy"}.get(library, library)
    found = [(name, entry, MODULES[library]) for name, entry in spellings(prefix)]
    found += [(name, entry, "ef") for name, entry in spellings("ef")]
    return [
        (name if name[0] == "." else f"{module}.{name}", entry)
        for name, entry, module in found
        # The one has arbitrary values, and the others are tried as operators.
        if name != "empty_like" and ".__" not in name
    ]


class Proposer:
    def __init__(self, random, library, dtypes):
        self.random, self.library, self.dtypes = random, library, dtypes
        self.arrays, self.containers, self.captured = {}, {}, set()
        """What the body has now, by the expression for each; and the globals, which it cannot rebind."""
        kinds = {
            self.from_table: 9,
            self.arithmetic: 8,
            self.view: 5,
            self.in_place: 4,
            self.assignment: 5,
            self.other_write: 2,
            self.unknown_call: 2,
            self.question: 1,
            self.temporary: 1,
            self.store: 2,
            self.forget: 1,
            self.loop: 0.6,
            self.block: 2.5,
        }
        # Each function has its own mix, so that some go a long way with no flush.
        self._kinds = {
            kind: usual * self.pick(0.02, 0.02, 1, 1, 3) for kind, usual in kinds.items()
        }
        self._own_weight = self.pick(2, 4, 20)

    def statement(self, depth=0):
        kinds = self._kinds | dict.fromkeys([self.loop, self.block] * depth, 0)
        return self.random.choices(list(kinds), list(kinds.values()))[0]()

    # Parts

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def array(self, fits=lambda _: True):
        """Mostly one of the body's own, which is likely to be pending."""
        found = [path for path, x in self.arrays.items() if fits(x)] or list(self.arrays)
        return self.random.choices(
            found, [self._own_weight if path[0] == "v" else 1 for path in found]
        )[0]

    def partner(self, shape):
        """An array that broadcasts to a shape, if there is one."""

        def fits(x):
            pairs = zip(x.shape[::-1], shape[::-1], strict=False)
            return x.ndim <= len(shape) and all(own in (1, other) for own, other in pairs)

        return self.array(fits)

    def number(self):
        if self.chance(0.06):
            scalars = ["np.float64(0.5)", "np.float32(2)", "np.int64(2)"] * (
                self.library == "numpy"
            )
            return self.pick("1j", "(2**40)", "(2**70)", "(-0.0)", "(-2)", "[1, 2, 1]", *scalars)
        return self.pick(
            "2", "3", "1", "0", "(-1)", "0.5", "0.77", "1.5", "2.0", "(-0.25)", "True", "300"
        )

    def operand(self, shape):
        return self.number() if self.chance(0.3) else self.partner(shape)

    def name(self):
        return f"v{self.random.randrange(7)}"

    def key(self, shape):
        def entry(size):
            n = self.random.randrange(size or 1)
            return self.pick(
                ":", ":", f"{n}", f"{n}", "-1", f"{n}:", f":{n + 1}", "::2", "::-1", "1:", ":-1"
            )

        entries = list(map(entry, shape))
        if self.chance(0.4):
            cut = self.random.randint(0, len(entries))
            entries = self.pick(entries[:cut], [*entries[:cut], "..."], ["...", *entries[cut:]])
        if self.chance(0.1):
            entries.insert(self.random.randint(0, len(entries)), self.pick("None", "None", "9999"))
        return ", ".join(entries) or self.pick("...", "()")

    def reshaping(self, shape):
        last = shape[-1] if shape else 1
        return str(
            self.pick((-1,), shape[::-1], shape, (-1, last), (1, *shape), (2, -1), (prod(shape), 1))
        )

    def dtype(self):
        name = self.pick(*self.dtypes)
        return f"{MODULES[self.library]}.{name}"

    def indices(self):
        return self.array(lambda x: memory(x).dtype.kind == "i")

    def filled(self, template):
        x = self.array()
        shape = tuple(self.arrays[x].shape)
        parts = {
            "x": x,
            "y": self.partner(shape),
            "key": self.key(shape),
            "M": MODULES[self.library],
        }
        return template.format(
            **parts,
            shape=self.reshaping(shape),
            indices=self.indices() if "{indices}" in template else "",
            element=", ".join(["0"] * len(shape)) or "()",
            number=self.number(),
            new=self.name(),
            passes=self.pick(2, 3, 5, 5, 12, 40, 150, 300),
        )

    def one_of(self, groups):
        return self.filled(self.pick(*_templates(self.library, *groups.items())))

    def arguments(self, operation):
        """Going by the names in its signature. Any other parameter gets an operand, or a small number."""
        first = self.array()
        shape, found, by_name = tuple(self.arrays[first].shape), [], False
        rank = len(shape)

        def axis():
            return self.random.randrange(-rank, rank) if rank else 0

        makers = {
            "axis": lambda: axis() if self.chance(0.8) else self.pick(None, (0, -1), ()),
            "axis1": axis,
            "axis2": axis,
            "axes": lambda: self.pick(tuple(self.random.sample(range(rank), rank)), 1),
            "keepdims": lambda: self.chance(0.7),
            "copy": lambda: self.chance(0.5),
            "shape": lambda: self.reshaping(shape),
            "dtype": self.dtype,
            "size": lambda: self.pick(2, 3, 5),
            "indices": self.indices,
            "condition": lambda: f"({self.partner(shape)} > 0.77)",
            "arrays": lambda: f"[{first}, {self.array(lambda x: tuple(x.shape) == shape)}]",
        }
        parameters = signature(operation.bind).parameters.values()
        if operation.name in ("einsum", "contract"):
            return self.subscripts(first, is_statement=operation.name == "contract")
        for parameter in parameters:
            is_optional = parameter.default is not Parameter.empty
            if parameter.kind is Parameter.VAR_KEYWORD or (is_optional and self.chance(0.4)):
                by_name = True
                continue
            if parameter.name in makers:
                text = str(makers[parameter.name]())
            elif is_optional or parameter.kind is Parameter.KEYWORD_ONLY:
                text = str(self.pick(0, 1, 2))
            else:
                text = self.operand(shape) if first in found else first
            by_name |= parameter.kind is Parameter.KEYWORD_ONLY or (
                is_optional and self.chance(0.5)
            )
            is_torch = self.library == "torch" and self.chance(0.5)
            name = {"axis": "dim", "keepdims": "keepdim"}.get(parameter.name) if is_torch else None
            found.append(f"{name or parameter.name}={text}" if by_name else text)
        return found

    def subscripts(self, first, *, is_statement):
        operands, letters = [first, *[self.array() for _ in range(self.pick(0, 1, 1, 2))]], {}
        terms = [
            [
                letters.setdefault((n, self.pick(0, 0, 1)), chr(97 + len(letters)))
                for n in self.arrays[x].shape
            ]
            for x in operands
        ]
        if is_statement:
            left, *right = ["_".join([f"T{n}", *term]) for n, term in enumerate(terms)]
            return [repr(f"{left} {self.pick('=', '+=', '-=')} {' '.join(right)}"), *operands]
        output = self.random.sample(
            list(letters.values()), self.random.randint(0, min(len(letters), 3))
        )
        return [repr(f"{','.join(map(''.join, terms))}->{''.join(output)}"), *operands]

    # Statements

    def from_table(self):
        name, operation = self.pick(*_spellings(self.library))
        arguments = self.arguments(operation)
        if self.chance(0.25 if operation.takes_out else 0.03):
            if name[0] == "." and self.library == "torch":
                name += "_"
            else:
                shape = getattr(self.arrays.get(arguments[0]), "shape", None)
                arguments.append(f"out={self.array(lambda x: x.shape == shape)}")
        if name[0] == ".":
            name = f"{arguments.pop(0)}{name}"
        if name.endswith((".T", ".mT")):
            return f"{self.name()} = {name}"
        return f"{self.name()} = {name}({', '.join(arguments)})"

    def expression(self, x):
        name, _ = self.pick(*spellings("operator"))
        if name in _UNARY and self.chance(0.5):
            return _UNARY[name].format(x)
        symbol = _SYMBOLS[name] if name in _SYMBOLS and self.chance(0.4) else self.pick(*"+-**")
        return f" {symbol} ".join(self.random.sample([x, self.operand(self.arrays[x].shape)], 2))

    def arithmetic(self):
        text = self.expression(self.array())
        return f"{self.name()} = " + self.pick(text, text, f"({text}) * 0.5 + 0.25")

    def view(self):
        return f"{self.name()} = {self.one_of(templates.VIEWS)}"

    def unknown_call(self):
        return f"{self.name()} = {self.one_of(templates.UNKNOWN)}"

    def temporary(self):
        shape, value = tuple(self.arrays[self.array()].shape), self.pick(0, 0, 1, 2)
        # JAX's own arrays are rebound by `+=`, where a temporary is written.
        ending = " * 1" * (self.library == "jax")
        return f"{self.name()} = full({shape}, {value}, {self.pick(*self.dtypes)!r}){ending}"

    def question(self):
        return f"log.append({self.one_of(templates.QUESTIONS)})"

    def in_place(self):
        x, symbol = self.array(), self.pick(*"+++--***/&|@%", "**")
        return f"{x}{'[...]' * (x in self.captured)} {symbol}= {self.operand(self.arrays[x].shape)}"

    def assignment(self):
        x = self.array()
        shape = tuple(self.arrays[x].shape)
        key = self.key(shape)
        try:
            shape = eval(f"blank[{key}]", {"blank": np.broadcast_to(0, shape)}).shape
        except IndexError:
            shape = ()
        y = self.partner(shape)
        sources = [
            self.number(),
            y,
            y,
            self.expression(y),
            f"{x}[{key}] * 0.5 + {y}",
            f"{self.array()}[{key}]",
        ]
        return f"{x}[{key}] {self.pick('=', '=', '=', '+=', '*=')} {self.pick(*sources)}"

    def other_write(self):
        return self.one_of(templates.WRITES)

    def store(self):
        name = self.pick(*self.containers)
        x = self.array()
        x = self.pick(x, self.expression(x), f"({x}, [{self.expression(x)}])", f"Holder(u={x} * 2)")
        if isinstance(self.containers[name], list):
            forms = [
                "{0}.append({1})",
                "{0}[0] = {1}",
                "{0}.reverse()",
                "{2} = {0}.pop()",
                "log.append({0})",
            ]
        elif isinstance(self.containers[name], dict):
            forms = ["{0}['p'] = {1}", "{0}['r'] = {1}", "{2} = {0}.pop('q')", "log.append({0})"]
        else:
            forms = ["{0}.u = {1}", "{0}.w = {1}"]
        return self.pick(*forms).format(name, x, self.name())

    def forget(self):
        return f"del {self.name()}"

    def loop(self):
        return self.filled(self.pick(*templates.LOOPS))

    def block(self):
        one, other = (indent(self.statement(1), "    ") for _ in range(2))
        condition = self.filled(
            self.pick("{M}.sum({x}) > 0.77", "{x}[{element}] < 0.77", "{M}.max({x} * 2) > 1")
        )
        forms = [f"if {condition}:\n{one}\nelse:\n{other}", guarded(self.statement(1))]
        if module := {"torch": "torch", "tensor": "ef"}.get(self.library):
            forms += [f"with {module}.no_grad():\n{one}"] * 2
        if self.library == "numpy":
            forms.append(f"with np.errstate(divide='raise'):\n{one}")
        return self.pick(*forms)


def guarded(statement):
    handler = "except Exception as error:\n    log.append(type(error).__name__)"
    return f"try:\n{indent(statement, '    ')}\n{handler}"

"""Turns the model's arithmetic into the source of plain loops for its value and gradient.

PyTensor compiles the same arithmetic, as `model.graph`, but takes about a minute the first time and seconds
in every later process, and its gradient passes over the runs dozens of times. Here each array that is
indexed or added into gets one loop, all else is inlined, and the gradient is the same loops run backward.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# For each operation: its source, then the slope for each argument, where {g} is the result's own.
_RULES = {
    "add": ("{0} + {1}", "{g}", "{g}"),
    "sub": ("{0} - {1}", "{g}", "-{g}"),
    "mul": ("{0} * {1}", "{g} * {1}", "{g} * {0}"),
    "div": ("{0} / {1}", "{g} / {1}", "-{g} / {1} * {result}"),
    "exp": ("np.exp({0})", "{g} * {result}"),
    "log": ("log({0})", "{g} / {0}"),
    "sqrt": ("np.sqrt({0})", "0.5 * {g} / {result}"),
}
_BLOCK = 48


@dataclass(eq=False)
class Vector:
    """Element i of a vector: `array[place]`, or an operation on the elements i of its arguments."""

    tracer: "Tracer"
    length: str
    varies: bool  # with the parameters
    array: str = ""
    place: str = "i"
    operation: str = ""
    arguments: tuple["Vector | float", ...] = ()
    stored: "Vector | None" = field(default=None, repr=False)

    def __add__(self, other: "Vector | float") -> "Vector":
        return _apply("add", self, other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return _apply("sub", self, other)

    def __rsub__(self, other: float) -> "Vector":
        return _apply("sub", other, self)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return _apply("mul", self, other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return _apply("div", self, other)

    def __rtruediv__(self, other: float) -> "Vector":
        return _apply("div", other, self)

    def __pow__(self, exponent: int) -> "Vector":
        if exponent == 2 and self.operation == "sqrt" and isinstance(self.arguments[0], Vector):
            return self.arguments[0]
        return self if exponent == 1 else self * self ** (exponent - 1)

    def __getitem__(self, places: "Vector") -> "Vector":
        return Vector(
            self.tracer, places.length, self.varies, self.tracer.store(self).array, f"{places.array}[i]"
        )

    __radd__ = __add__
    __rmul__ = __mul__


def _apply(operation: str, *arguments: Vector | float) -> Vector:
    vectors = [argument for argument in arguments if isinstance(argument, Vector)]
    varies = any(vector.varies for vector in vectors)
    return Vector(vectors[0].tracer, vectors[0].length, varies, operation=operation, arguments=arguments)


class _Step(NamedTuple):
    forward: list[str]
    backward: list[str]


class Tracer:
    """The `ops` of `model.likelihood`, recording instead of computing."""

    def __init__(self) -> None:
        self._steps: list[_Step] = []

    def given(self, name: str, *, varies: bool = False) -> Vector:
        """An array that the source finds under `name`. If it varies, its gradient is added to `d_name`."""
        return Vector(self, f"len({name})", varies, name)

    def exp(self, vector: Vector) -> Vector:
        return _apply("exp", vector)

    def log(self, vector: Vector) -> Vector:
        return _apply("log", vector)

    def sqrt(self, vector: Vector) -> Vector:
        return _apply("sqrt", vector)

    def store(self, vector: Vector) -> Vector:
        if vector.array and vector.place == "i":
            return vector
        vector.stored = vector.stored or self.concatenate([vector])
        return vector.stored

    def concatenate(self, vectors: Sequence[Vector]) -> Vector:
        lengths = [vector.length for vector in vectors]
        result = self._zeros(" + ".join(lengths))
        for index, vector in enumerate(vectors):
            self._accumulate(result, " + ".join([*lengths[:index], "i"]), vector)
        return result

    def add_at(self, base: Vector, places: Vector, values: Vector) -> Vector:
        result = self.concatenate([base])
        self._accumulate(result, f"{places.array}[i]", values)
        return result

    def dot(self, matrix: Vector, vector: Vector) -> Vector:
        """A square matrix of data, flattened by rows, times a vector."""
        source, size = self.store(vector).array, vector.length
        result = self._zeros(size)
        head = [f"for i in range({size}):", f"    row = {matrix.array}[i * {size} : (i + 1) * {size}]"]
        over = "    for j in range(len(row)):"
        forward = [
            *head,
            "    inner = 0.0",
            over,
            f"        inner += row[j] * {source}[j]",
            f"    {result.array}[i] = inner",
        ]
        backward = [
            *head,
            f"    inner = d_{result.array}[i]",
            over,
            f"        d_{source}[j] += row[j] * inner",
        ]
        self._steps.append(_Step(forward, backward))
        return result

    def source(self, terms: Sequence[Vector]) -> list[str]:
        """Lines that leave the sum of all the terms' elements in `total`, and add up its gradient."""
        lines = ["total = 0.0", *(line for step in self._steps for line in step.forward)]
        longest = max(terms, key=lambda term: len(_body(term, None, None).arithmetic))
        for term in terms:
            lines += _loop_in_blocks(term) if term is longest else _loop(term, "total += {}", "1.0")
        return lines + [line for step in reversed(self._steps) for line in step.backward]

    def _zeros(self, length: str) -> Vector:
        name = f"work{len(self._steps)}"
        self._steps.append(_Step([f"{name} = np.zeros({length})", f"d_{name} = np.zeros({length})"], []))
        return self.given(name, varies=True)

    def _accumulate(self, target: Vector, place: str, values: Vector) -> None:
        forward = _loop(values, f"{target.array}[{place}] += {{}}", None)
        self._steps.append(
            _Step(forward, _loop(values, None, f"d_{target.array}[{place}]") if values.varies else [])
        )


class _Body(NamedTuple):
    reads: list[tuple[str, str]]  # a variable, and the element that it holds
    arithmetic: list[str]
    slopes: list[tuple[str, str]]  # a variable, and the element of the gradient that it is added to


def _body(result: Vector, use: str | None, slope: str | None) -> _Body:
    """Computes an element, puts it to `use`, and passes its `slope` back to the arrays that it read."""
    names: dict[Vector, str] = {}
    body = _Body([], [], [])

    def name_of(node: Vector | float) -> str:
        if not isinstance(node, Vector):
            return f"({float(node)!r})"
        if node not in names:
            arguments = list(map(name_of, node.arguments))
            names[node] = f"v{len(names)}"
            if node.array:
                body.reads.append((names[node], f"{node.array}[{node.place}]"))
            else:
                body.arithmetic.append(f"{names[node]} = {_RULES[node.operation][0].format(*arguments)}")
        return names[node]

    last = name_of(result)
    if use:
        body.arithmetic.append(use.format(last))
    parts = {result: [slope]} if slope else {}
    for node, name in reversed(names.items()):
        if node not in parts:
            continue
        body.arithmetic.append(f"d{name} = " + " + ".join(parts[node]))
        if node.array:
            body.slopes.append((f"d{name}", f"d_{node.array}[{node.place}]"))
            continue
        for argument, rule in zip(node.arguments, _RULES[node.operation][1:], strict=True):
            if isinstance(argument, Vector) and argument.varies:
                part = rule.format(*map(name_of, node.arguments), g=f"d{name}", result=name)
                parts.setdefault(argument, []).append(part)
    return body


def _loop(result: Vector, use: str | None, slope: str | None) -> list[str]:
    reads, arithmetic, slopes = _body(result, use, slope)
    lines = [*(f"{name} = {element}" for name, element in reads), *arithmetic]
    return _block(
        f"for i in range({result.length})", lines + [f"{element} += {name}" for name, element in slopes]
    )


def _loop_in_blocks(term: Vector) -> list[str]:
    """Gathers, computes and scatters a block at a time, so that the compiler vectorises the computing.

    It does so only if the block is on the stack, where no array that is read can overlap it.
    """
    reads, arithmetic, slopes = _body(term, "total += {}", "1.0")
    gathers = [(name, source) for name, source in reads if not source.endswith("[i]")]
    held = {name: f"held[np.uint64({row * _BLOCK}) + j]" for row, (name, _) in enumerate(gathers + slopes)}
    each, element = "for j in range(np.uint64(count))", "i = np.uint64(start) + j"
    middle = [*(f"{name} = {held.get(name, source)}" for name, source in reads), *arithmetic]
    lines = [
        f"count = min({_BLOCK}, {term.length} - start)",
        *_block(each, [element, *(f"{held[name]} = {source}" for name, source in gathers)]),
        *_block(each, [element, *middle, *(f"{held[name]} = {name}" for name, _ in slopes)]),
        *_block(each, [element, *(f"{target} += {held[name]}" for name, target in slopes)]),
    ]
    size = len(held) * _BLOCK
    return [
        f"held = carray(on_stack({size}), {size})",
        *_block(f"for start in range(0, {term.length}, {_BLOCK})", lines),
    ]


def _block(head: str, lines: list[str]) -> list[str]:
    return [f"{head}:", *(f"    {line}" for line in lines)]

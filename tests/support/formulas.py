"""Random formulas, each with its own evaluation in Arb, and random damage to their text."""

import math
import operator

from flint import arb

NAMES = ("x", "lambda", "I", "θ")
_METHODS = ("sin", "cos", "tan", "atan", "tanh", "exp", "log", "sqrt")
_UNARY = {
    **{name: operator.methodcaller(name) for name in _METHODS},
    "sigmoid": lambda z: 1 / (1 + (-z).exp()),
    "abs": abs,
}
_SEVERAL = {"min": arb.min, "max": arb.max, "clip": lambda z, low, high: z.max(low).min(high)}
_BINARY = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_NUMBERS = ("0", "1", "2", "3.", ".5", "0.1", "1e-3", "2.5E1", "pi")
_EXPONENTS = {"2": 2, "3": 3, "-1": -1, "-2": -2, "7": 7, "0.5": 0.5, "1.75": 1.75, "0.3": 0.3}
_DEBRIS = (
    *"()^*/+-,. e0_'\"[]{}\\\n\t\0²\ud800",
    *("**", "9" * 400, "1e308", "1e-320", "^999", "^9^9", "exp(", "/0", "((((", "__import__"),
)
_SUM, _PRODUCT, _SIGN, _ATOM = range(4)


def random_formula(rng, depth):
    """Return a text with no more brackets than mathematics needs, and its function of a dict."""
    return _tree(rng, depth)[:2]


def damaged(rng, text):
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(text) + 1)
        piece = rng.choice(_DEBRIS) if rng.random() < 0.8 else text * rng.choice([1, 30])
        text = text[:start] + piece + text[start + rng.choice([0, 0, 1, 5]) :]
    return text


def _tree(rng, depth):
    """The third result says how tightly the text binds."""

    def operand(binding):
        text, value, own = _tree(rng, depth - 1)
        return (text if own >= binding else f"({text})"), value

    kind = rng.choice("bbbbfpsm" if depth else "nnc")
    if kind == "n":
        name = rng.choice(NAMES)
        return name, lambda at: at[name], _ATOM
    if kind == "c":
        number = rng.choice(_NUMBERS)
        return number, lambda _: arb(math.pi if number == "pi" else float(number)), _ATOM
    if kind == "b":
        sign = rng.choice(list(_BINARY))
        binding = _SUM if sign in "+-" else _PRODUCT
        (left, a), (right, b), space = operand(binding), operand(binding + 1), rng.choice(["", " "])
        return space.join([left, sign, right]), lambda at: _BINARY[sign](a(at), b(at)), binding
    if kind == "s":
        text, a = operand(_SIGN)
        return f"-{text}", lambda at: -a(at), _SIGN
    if kind == "p":
        (text, a), (written, power) = operand(_ATOM), rng.choice(list(_EXPONENTS.items()))
        return f"{text}{rng.choice(['^', '**'])}{written}", lambda at: a(at) ** power, _SIGN
    name, function = rng.choice(list((_UNARY if kind == "f" else _SEVERAL).items()))
    count = 1 if kind == "f" else 3 if name == "clip" else 2
    texts, values = zip(*(operand(_SUM) for _ in range(count)), strict=True)
    return f"{name}({', '.join(texts)})", lambda at: function(*(a(at) for a in values)), _ATOM

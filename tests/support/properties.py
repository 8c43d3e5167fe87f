"""VNN-LIB 1.0 text, and instances on disk."""

from tests.support.models import saved


def declared(inputs, outputs):
    names = [f"X_{i}" for i in range(inputs)] + [f"Y_{j}" for j in range(outputs)]
    return "".join(f"(declare-const {name} Real)\n" for name in names)


def boxed(inputs, outputs, *assertions, lower=-1, upper=1):
    limits = [f"(and (>= X_{i} {lower}) (<= X_{i} {upper}))" for i in range(inputs)]
    return declared(inputs, outputs) + "".join(f"(assert {a})\n" for a in (*limits, *assertions))


def instance(folder, model, text, name="case"):
    (folder / f"{name}.vnnlib").write_text(text)
    return saved(model, folder / f"{name}.onnx"), folder / f"{name}.vnnlib"

"""Write the tables of docs/ops.md and the gallery that it shows, from the ops' definitions."""

import inspect
import textwrap

import numpy as np

import cudnn_act as ca
from cudnn_act import ops
from cudnn_act.ops.define import ACTIVATIONS, definition_of
from tools import documents

GROUPS = {
    "Activations": ("piecewise", "exponential", "algebraic", "self_gated"),
    "Scale, shift and learned parameters": ("affine",),
    "Casts and 8-bit types": ("precisions",),
    "Gated": ("gated",),
    "Reductions, softmax and norms": ("rowwise", "losses"),
    "Building blocks": ("blocks",),
}


def row(op):
    signature = str(inspect.signature(op)).partition(", *")[0]
    meaning = inspect.getdoc(op).partition("\n")[0].replace("``", "`").replace("|", "\\|")
    bound = definition_of(op).max_ulp
    return [f"`{op.__name__}{signature})`", meaning, "" if bound is None else bound]


def defined_in(*modules):
    every = [getattr(ops, name) for name in ops.__all__]
    return [op for op in every if op.__module__.rpartition(".")[2] in modules]


def maths():
    """Their names say what they compute, so a list will do."""
    bounds = {f"`{op.__name__}`": definition_of(op).max_ulp for op in defined_in("maths")}
    names = (name if bound is None else f"{name} ({bound})" for name, bound in bounds.items())
    text = f"Each takes one array, and any float32 bound is in brackets: {', '.join(names)}."
    return textwrap.fill(text, 120)


def render():
    parts = []
    for title, modules in GROUPS.items():
        rows = [row(op) for op in defined_in(*modules)]
        columns = 3 if any(bound != "" for *_, bound in rows) else 2
        header, *rows = (line[:columns] for line in [["Op", "Value", "float32 bound, ULP"], *rows])
        parts.append(f"## {title}\n\n{documents.table(header, rows)}")
    return "\n\n".join([*parts, f"## Maths\n\n{maths()}"])


def plot():
    from matplotlib.figure import Figure

    x = np.linspace(-4, 7, 1101)
    figure = Figure(figsize=(12, 8.5), layout="constrained")
    panels = figure.subplots(5, 6, sharex=True).ravel()
    for panel, (name, op) in zip(panels, sorted(ACTIVATIONS.items()), strict=False):
        parameters = (-1, 2) if op is ca.clip else ()
        panel.plot(x, op(x, *parameters), label="value")
        panel.plot(x, op.backward(np.ones_like(x), x, *parameters), lw=1, label="derivative")
        panel.set_title(f"{name}{parameters or ''}", fontsize=10)
        panel.grid(alpha=0.3)
    for panel in panels[len(ACTIVATIONS) :]:
        panel.axis("off")
    panels[-1].legend(*panels[0].get_legend_handles_labels(), loc="center")
    figure.savefig(documents.DOCS / "gallery.png", dpi=80)


if __name__ == "__main__":
    documents.replace_section("ops.md", "reference", render())
    plot()

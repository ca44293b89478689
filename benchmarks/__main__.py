"""Reruns the CPU benchmarks, and writes docs/benchmarks.md and its chart from their figures."""

import argparse
import ast
import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import markdown_table
from benchmarks.leads import LEADS

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
# Each benchmark's title, and the positions of its tables that the manual shows.
SECTIONS = {
    "steps": ("Whole steps", [0]),
    "messages": ("Messages on edges", [0]),
    "sparse": ("Sparse training", [0, 2]),
    "reindex": ("Reindexing", [0, 4]),
    "loader": ("Loading", [0]),
    "rows": ("Worker processes", [0, 1]),
    "xla_bytes": ("Memory traffic on a GPU, as compiled", [0, 1]),
    "fused": ("Fused sums", []),
    "recommender": ("A recommender", []),
    "loss": ("Host code", []),
    "rebatching": ("Rebatching", []),
    "files": ("Files", []),
    "file_costs": ("File costs", []),
}
# In a benchmark's docstring, this heads the part that the manual leaves out.
NOT_SHOWN = "\n\nFurther details:"
# The saved figures of xla_bytes need JAX's CUDA plugin, so it is rerun only by name.
OPTIONS = {"xla_bytes": ["--h100"]}
INTRODUCTION = """\
# Benchmarks

`python -m benchmarks` reruns the timings and rewrites this page; name some benchmarks to rerun only
those. It needs Linux, `pip install ".[bench]"` and `pip install --no-deps fbgemm-gpu-cpu==1.8.0`.
Contenders take turns within one run, and ratios compare medians. The machine is shared, and its
times vary twofold between runs, so compare only within a table. Nothing has been timed on a
[GPU](gpu.md).

Each section gives the figures to decide by. All the others are in `benchmarks/results/`, with the
versions that were used, and each benchmark's `--help` gives its method.

![Milliseconds for training steps in jaxlayers, plain JAX and PyTorch](benchmarks.png)
"""


def results(name):
    return HERE / "results" / f"{name}.json"


def arguments(name):
    return ["-m", f"benchmarks.{name}", *OPTIONS.get(name, [])]


def section(name):
    title, shown = SECTIONS[name]
    saved = json.loads(results(name).read_text())
    machine, tables = saved["machine"], list(saved["tables"].items())
    parts = [f"## {title}", f"**{LEADS[name](*saved['tables'].values())}**"]
    if shown:
        method = ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text()))
        parts.append(method.split(NOT_SHOWN)[0])
    for caption, rows in (tables[i] for i in shown):
        columns = [column for column in rows[0] if any(row[column] for row in rows)]
        parts += [f"### {caption}", markdown_table([{c: row[c] for c in columns} for row in rows])]
    parts.append(
        f"Command: `python {' '.join(arguments(name))}`, on {machine['cores']} cores of an "
        f"{machine['processor']} with JAX {machine['jax']}."
    )
    return "\n\n".join(parts) + "\n"


def draw_chart():
    (rows,) = json.loads(results("steps").read_text())["tables"].values()
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    for axes, row in zip(figure.subplots(2, len(rows) // 2).flat, rows, strict=True):
        ms = {name: row[f"{name}, ms"] for name in ("jaxlayers", "plain JAX", "PyTorch")}
        if row["strongest peer"] == "FBGEMM":
            del ms["PyTorch"]
            ms["FBGEMM"] = ms["jaxlayers"] * row["over that peer, times"]
        bars = axes.bar(list(ms), list(ms.values()), color=["C0", "0.7", "C1"])
        axes.bar_label(bars, fmt=lambda value: f"{float(f'{value:.3g}'):,g}")
        axes.set(title=row["step"], yticks=[], ymargin=0.15)
        axes.tick_params(labelsize=8, length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle("Milliseconds for a training step on two CPU cores; lower is better", size=10)
    figure.savefig(DOCS / "benchmarks.png")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument("--render-only", action="store_true", help="use the saved figures")
    args = parser.parse_args()
    names = args.names or [name for name in SECTIONS if name not in OPTIONS]
    for name in [] if args.render_only else names:
        command = [sys.executable, *arguments(name), "--json", results(name)]
        subprocess.run(command, cwd=HERE.parent, check=True)
    (DOCS / "benchmarks.md").write_text("\n".join([INTRODUCTION, *map(section, SECTIONS)]))
    draw_chart()


if __name__ == "__main__":
    main()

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
SECTIONS = {
    "steps": "Whole steps",
    "fused": "Fused sums",
    "reindex": "Reindexing",
    "sparse": "Sparse training",
    "loss": "Host code",
    "loader": "Loading and prefetching",
    "rows": "Processes, packing, subsets and mixtures",
    "rebatching": "Rebatching",
    "files": "Files",
    "file_costs": "File costs",
    "xla_bytes": "Memory traffic on a GPU, as compiled",
}
# Its saved figures need JAX's CUDA plugin, so it is rerun only by name.
OPTIONS = {"xla_bytes": ["--h100"]}
INTRODUCTION = """\
# Benchmarks

`python -m benchmarks` reruns the timings and rewrites this page. It needs Linux and
`pip install ".[bench]"`; name some benchmarks to rerun only those. Contenders take turns within one
run, and a ratio is one of medians. These figures come from a shared virtual machine, whose times
vary by a factor of two or more between runs, so compare only within a row. Nothing has been timed
on a [GPU](gpu.md).

![Milliseconds for four training steps in jaxlayers, plain JAX and PyTorch](benchmarks.png)
"""


def results(name):
    return HERE / "results" / f"{name}.json"


def arguments(name):
    return ["-m", f"benchmarks.{name}", *OPTIONS.get(name, [])]


def section(name):
    saved = json.loads(results(name).read_text())
    method = ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text()))
    machine = ", ".join(f"{key} {value}" for key, value in saved["machine"].items())
    tables = (f"### {title}\n\n{markdown_table(rows)}" for title, rows in saved["tables"].items())
    command = f"Command: `python {' '.join(arguments(name))}`. Run with: {machine}."
    lead = f"**{LEADS[name](*saved['tables'].values())}**"
    return "\n\n".join([f"## {SECTIONS[name]}", lead, method, command, *tables]) + "\n"


def draw_chart():
    (rows,) = json.loads(results("steps").read_text())["tables"].values()
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    names = ["jaxlayers", "plain JAX", "PyTorch"]
    for axes, row in zip(figure.subplots(1, len(rows)), rows, strict=True):
        bars = axes.bar(names, [row[f"{name}, ms"] for name in names], color=["C0", "0.7", "C1"])
        axes.bar_label(bars, fmt="%.3g")
        axes.set(title=row["step"], yticks=[], ymargin=0.12)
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

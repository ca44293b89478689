"""Reruns the CPU benchmarks, and then writes docs/benchmarks.md and its chart from their figures."""

import argparse
import ast
import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import markdown_table

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"
SECTIONS = {
    "reindex": "Reindexing",
    "loss": "A loss from a callback",
    "loader": "Loading and prefetching",
    "rebatching": "Rebatching",
    "files": "Files",
}
INTRODUCTION = """\
# Benchmarks

`python -m benchmarks` reruns everything here and rewrites this page; it needs `pip install ".[bench]"`
and Linux. Name some benchmarks to rerun only those. Contenders take turns within one run, and a ratio
is one of medians. The machine is a shared virtual one, whose times vary by up to a factor of two
between runs, so compare within a row. Nothing has been timed on a [GPU](gpu.md).

![Speed-up of the backward pass over the fastest peer, by workload and dtype](benchmarks.png)
"""


def results(name):
    return HERE / "results" / f"{name}.json"


def section(name):
    saved = json.loads(results(name).read_text())
    method = ast.get_docstring(ast.parse((HERE / f"{name}.py").read_text()))
    machine = ", ".join(f"{key} {value}" for key, value in saved["machine"].items())
    tables = (f"### {title}\n\n{markdown_table(rows)}" for title, rows in saved["tables"].items())
    command = f"Command: `python -m benchmarks.{name}`. Measured with: {machine}."
    return "\n\n".join([f"## {SECTIONS[name]}", method, command, *tables]) + "\n"


def draw_chart():
    tables = json.loads(results("reindex").read_text())["tables"]
    cells = tables["Backward: milliseconds (relative error)"]
    figure = Figure(figsize=(7.5, 3.1), layout="constrained")
    axes = figure.subplots()
    for shift, dtype in [(-0.2, "float32"), (0.2, "bfloat16")]:
        rows = [cell for cell in cells if cell["dtype"] == dtype]
        heights = [row["speed-up over the fastest peer"] for row in rows]
        bars = axes.bar([i + shift for i in range(len(rows))], heights, 0.38, label=dtype)
        axes.bar_label(bars, fmt="%.1f")
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="fastest of XLA and PyTorch")
    axes.set_xticks(range(len(rows)), [row["workload"] for row in rows])
    axes.set(title="batch_reindex: backward pass on a CPU", ylabel="times as fast", ymargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(DOCS / "benchmarks.png")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=SECTIONS, help=f"some of {', '.join(SECTIONS)}")
    parser.add_argument("--render-only", action="store_true", help="use the saved figures")
    args = parser.parse_args()
    for name in [] if args.render_only else args.names:
        command = [sys.executable, "-m", f"benchmarks.{name}", "--json", results(name)]
        subprocess.run(command, cwd=HERE.parent, check=True)
    (DOCS / "benchmarks.md").write_text("\n".join([INTRODUCTION, *map(section, SECTIONS)]))
    draw_chart()


if __name__ == "__main__":
    main()

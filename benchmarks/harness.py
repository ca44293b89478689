"""Timing and reporting that every benchmark shares."""

import argparse
import ctypes
import json
import os
import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

PACKAGES = {"jax", "flax", "numpy", "torch", "grain", "jax-dataloader", "pyarrow", "uproot"}
PACKAGES |= {"fbgemm-gpu-cpu", "torch-geometric"}
# The `pause` to give `interleave` when PyTorch is among the contenders.
PAUSE = 0.02


def interleave(
    contenders: Mapping[str, Callable[[], Any]], rounds: int, pause: float = 0
) -> dict[str, float]:
    """Returns each contender's median seconds a call, after one call to warm it up.

    Every round runs each contender once, in a new order, so that noise and whatever a neighbour
    left in the caches fall on all alike. PyTorch's threads spin for some milliseconds after a call,
    at the cost of the next contender, unless a `pause` in seconds comes before each.
    """
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    shuffler = random.Random(0)
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for name in order:
            if pause:
                time.sleep(pause)
            start = time.perf_counter()
            jax.block_until_ready(contenders[name]())
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def scratch_megabytes(compiled: jax.stages.Compiled) -> float:
    """Returns the compiler's peak of temporary memory for a program."""
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def extra_bytes(call: Callable[[], Any]) -> int:
    """Returns the rise in peak resident memory during a call, less its results. Linux only."""

    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    result = jax.block_until_ready(call())
    return max(peak() - before - sum(x.nbytes for x in jax.tree.leaves(result)), 0)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the options that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--json", type=Path, help="write the figures to this file")
    return parser


def markdown_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Formats rows that share their keys, with floats to three significant digits."""

    def line(cells: Iterable[Any]) -> str:
        texts = (f"{float(f'{c:.3g}'):,.12g}" if isinstance(c, float) else str(c) for c in cells)
        return f"| {' | '.join(texts)} |"

    body = (line(row.values()) for row in rows)
    return "\n".join([line(rows[0]), line("---" for _ in rows[0]), *body])


def processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()


def report(tables: Mapping[str, Sequence[Mapping[str, Any]]], path: Path | None) -> None:
    """Prints named tables and, given a path, saves them with the machine that they describe."""
    for name, rows in tables.items():
        print(f"\n{name}\n\n{markdown_table(rows)}", flush=True)
    if path is None:
        return
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    machine = {
        "processor": f"{processor()} ({platform.machine()})",
        "cores": os.cpu_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
        **{name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "tables": tables}, indent=1) + "\n")

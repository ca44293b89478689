"""What reading Parquet costs in bytes, memory and time as hosts, rows and columns grow.

Large sources list one file many times, so all reads come from the page cache. Bytes are those that
the process asked the system for during one shard's epoch, opening included, over 6 GB of 28 float32
columns in row groups of 15 MB. Peaks are the resident size of a fresh process, and growth is the
part of it that came after the source was opened. The strings are 100 texts of 2 KB, repeated; the
images are fixed-size lists of 12,288 uint8 in row groups of 25 MB, of which the first 60,000 of a
shuffled epoch are read. The sorted file has 10 classes in 10 million rows of the 28 columns, in
pyarrow's default row groups of 117 MB. Batches have 256 rows, or 8,192 over all shards.
"""

import itertools
import json
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import jaxlayers as jl
from benchmarks.harness import argument_parser, interleave, report

MB = 1e6
COLUMNS = 28


def write(folder, name, columns, **options):
    pq.write_table(pa.table(columns), path := folder / f"{name}.parquet", **options)
    return path


def bytes_of_a_shard(folder, scale):
    rng = np.random.default_rng(0)
    columns = {f"x{i}": rng.random((1 << 19) // scale, np.float32) for i in range(COLUMNS)}
    path = write(folder, "wide", columns, row_group_size=(1 << 17) // scale, use_dictionary=False)
    paths, table = [path] * 102, []
    for shards, partitions in [(8, None), (8, 8), (8, 64), (64, 64)]:
        before = psutil.Process().io_counters().read_chars
        shard = (shards // 2 - 1, shards)
        for _ in jl.DataLoader(jl.from_parquet(paths), 8192, shard=shard, partitions=partitions):
            pass
        read = psutil.Process().io_counters().read_chars - before
        table.append(
            {
                "shards": shards,
                "partitions": partitions or "none",
                "MB read by one shard": read / MB,
                "times its share": read * shards / (len(paths) * path.stat().st_size),
            }
        )
    return table


def measure(path, copies, batches, memory):
    """Runs in the fresh process."""
    source = jl.from_parquet([path] * copies)
    before = psutil.Process().memory_info().rss
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = jl.DataLoader(source, 256, shuffle_memory=memory)
    classes = [
        np.count_nonzero(np.bincount(batch["label"])) if "label" in batch else 0
        for batch in itertools.islice(loader, batches)
    ]
    # Unlike `getrusage`, this does not count the parent's memory from before `exec`.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    peak = int(status["VmHWM"].split()[0]) * 1024
    print(json.dumps([len(source), peak / MB, (peak - before) / MB, np.mean(classes), len(caught)]))


def in_fresh_process(path, copies, batches=None, memory=None):
    code = f"import benchmarks.file_costs as b; b.measure{str(path), copies, batches, memory}"
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def memory(folder, scale):
    texts = pa.array([f"{i:04d}" + "x" * 2044 for i in range(100)])
    pixels = np.random.default_rng(0).integers(256, size=2000 // scale * 12288, dtype=np.uint8)
    strings = write(folder, "strings", {"text": texts.take(np.arange(10_000 // scale) % 100)})
    images = write(folder, "images", {"image": pa.FixedSizeListArray.from_arrays(pixels, 12288)})
    table = []
    for name, path, copies, batches in [
        ("repeated strings", strings, 90, None),
        ("images", images, 20, 60_000 // 256),
    ]:
        for times in (1, 10) if scale == 1 else (1,):
            rows, peak, growth, *_ = in_fresh_process(path, copies * times, batches)
            table.append(
                {"column": name, "rows": f"{rows:,}", "peak MB": peak, "growth MB": growth}
            )
    return table


def slices(folder, scale):
    path = write(folder, "narrow", dict.fromkeys("ab", np.zeros((1 << 18) // scale)))

    def read(copies):
        jl.from_parquet([path] * copies)[:]

    seconds = interleave({copies: partial(read, copies) for copies in (60, 120, 240)}, 2)
    sizes = {copies: copies * (4 << 20) / scale / MB for copies in seconds}
    return [{"MB": sizes[n], "seconds": s, "MB a second": sizes[n] / s} for n, s in seconds.items()]


def opening(folder, scale):
    paths = {
        count: write(folder, str(count), {f"c{i}": np.ones(1) for i in range(count)})
        for count in (500 // scale, 2000 // scale, 8000 // scale)
    }
    seconds = interleave({n: partial(jl.from_parquet, path) for n, path in paths.items()}, 2)
    return [{"columns": n, "ms": 1e3 * s, "µs a column": 1e6 * s / n} for n, s in seconds.items()]


def sorted_classes(folder, scale):
    rows = 10_000_000 // scale
    columns = dict.fromkeys((f"x{i}" for i in range(COLUMNS - 1)), np.zeros(rows, np.float32))
    path = write(
        folder, "sorted", columns | {"label": np.arange(10, dtype="i4").repeat(rows // 10)}
    )
    table = []
    for mib in (None, 640, 1280) if scale == 1 else (1280,):
        _, peak, _, classes, warned = in_fresh_process(path, 1, memory=mib and mib << 20)
        table.append(
            {
                "shuffle_memory, MiB": mib or "default",
                "classes in a batch, of 10": classes,
                "warns": "yes" if warned else "no",
                "peak MB": peak,
            }
        )
    return table


def main():
    args = argument_parser(__doc__).parse_args()
    tables = {
        "The bytes that one shard reads": bytes_of_a_shard,
        "Memory for strings and images": memory,
        "Reading everything with source[:]": slices,
        "Opening a file of many columns": opening,
        "A file sorted by class": sorted_classes,
    }
    with tempfile.TemporaryDirectory() as folder:
        scale = 100 if args.small else 1
        report({name: run(Path(folder), scale) for name, run in tables.items()}, args.json)


if __name__ == "__main__":
    main()

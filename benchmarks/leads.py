"""The one result that leads each section of docs/benchmarks.md, computed from its tables."""

import statistics


def span(rows, column):
    values = [row[column] for row in rows if row[column] != ""]
    low, high = (f"{value:.{1 if value >= 1.1 else 2}f}" for value in (min(values), max(values)))
    return low if low == high else f"{low} to {high}"


def steps(rows):
    return f"A step is {span(rows, 'over that peer, times')} times as fast as the best peer's."


def fused(rows, *_):
    ratios = span(rows, "Edges or bag over PyTorch, times")
    return f"Graph layers and bags are {ratios} times as fast as PyTorch's."


def messages(layers, mean, *_):
    ratio = span(mean, "over plain JAX, geometric mean")
    saving = min(row["plain JAX scratch, MB"] / row["jaxlayers scratch, MB"] for row in layers[:3])
    return f"The first size has {ratio} times plain JAX's speed, in 1/{saving:.0f} of its scratch."


def reindex(_, cells, *others):
    def mean(dtype):
        ratios = (row["over the fastest peer, times"] for row in cells if row["dtype"] == dtype)
        return statistics.geometric_mean(ratios)

    return (
        f"The backward pass is on average {mean('float32'):.1f} times as fast as the fastest "
        f"peer's in float32, and {mean('bfloat16'):.1f} times in bfloat16."
    )


def sparse(rows, *_):
    return f"A step is {span(rows, 'times faster')} times as fast as SparseAdam's or FBGEMM's."


def loss(losses, layers, _, estimates):
    return (
        f"A trivial callback runs {span(losses + layers, 'times faster')} times as fast as through "
        "a hand-written `pure_callback`. Threads or vectorized probes make an estimator "
        f"{span(estimates, 'times faster')} times as fast."
    )


def loader(rows, *_):
    ratios = span(rows, "jaxlayers / hand loop")
    return f"One iterator over many epochs is {ratios} times as fast as a hand-written loop."


def rows(loaders, *_):
    ratio = span(loaders[1:2], "times one thread")
    return f"Two processes tokenize {ratio} times as fast as one thread."


def rebatching(rows):
    queues = [row for row in rows if row["contender"].startswith("RebatchingQueue")]
    return f"The queue moves {span(queues, 'million rows a second')} million rows a second."


def files(from_disk, cached, *_):
    def ratios(rows, kind):
        return span([row for row in rows if row["files"].startswith(kind)], "jaxlayers / library")

    return (
        f"A shuffled Parquet epoch has {ratios(from_disk, 'Parquet')} times the speed of pyarrow's "
        f"unshuffled read, or {ratios(cached, 'Parquet')} from the page cache. For ROOT and "
        f"uproot, the ratio is {ratios(from_disk, 'ROOT')}."
    )


def file_costs(shards, *_):
    partitioned = [row for row in shards if row["partitions"] != "none"]
    ratio = span(partitioned, "times its share")
    return f"With `partitions`, a shard reads {ratio} times its share of the bytes."


def xla_bytes(counts, _):
    waits = sum(row["loops of unknown length"] + row["conditionals"] for row in counts)
    return f"These steps have {waits or 'no'} loops or branches that make the host wait."


def recommender(rows):
    ms = {row["contender"]: row["step, ms"] for row in rows}
    gain = ms["jaxlayers"] / ms["jaxlayers, one pass"]
    return f"Without `jax.checkpoint`, the recipe's step is {gain:.1f} times as fast."


LEADS = {
    lead.__name__: lead
    for lead in (
        steps,
        fused,
        messages,
        reindex,
        sparse,
        recommender,
        loss,
        loader,
        rows,
        rebatching,
        files,
        file_costs,
        xla_bytes,
    )
}

"""Learns an embedding of handwritten digits, in which the nearest neighbour is the same digit.

A loader and a prefetcher feed one jitted step. There a Flax encoder embeds the batch, triplets are
mined in it and gathered by `batch_reindex`, and SciPy computes their loss through `memory_loss`.
"""

import argparse
import hashlib
import time
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxlayers as jl

try:
    from matplotlib.figure import Figure
    from scipy.special import expit
    from sklearn.datasets import load_digits
    from sklearn.manifold import TSNE
    from sklearn.model_selection import train_test_split
    from sklearn.neighbors import KNeighborsClassifier
    from tqdm.auto import tqdm
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}. In the checkout, run: pip install '.[demo]'") from None

Examples = tuple[np.ndarray, np.ndarray]
SHARPNESS = 4.0


class Encoder(nnx.Module):
    """Maps rows of features to points on the unit sphere."""

    def __init__(self, features: int, dimensions: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.Sequential(
            nnx.Dropout(0.15, rngs=rngs),
            nnx.Linear(features, 256, rngs=rngs),
            nnx.gelu,
            nnx.Linear(256, 256, rngs=rngs),
            nnx.gelu,
            nnx.Linear(256, dimensions, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        """Embeds a batch."""
        z = self.layers(x)
        return z * jax.lax.rsqrt((z**2).sum(-1, keepdims=True) + 1e-12)


def mine_triplets(z: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Makes a triplet for each row of the embeddings `z`, with that row as the anchor.

    The positive is the next row of the same class, wrapping around at the end of the batch. The
    negative is the nearest row of another class.

    Returns:
        The `[3, batch]` indices of anchors, positives and negatives, and a mask that is false for
        an anchor with no positive or no negative in the batch.
    """
    rows = jnp.arange(len(z))
    ahead = (rows[None, :] - rows[:, None]) % len(z)
    other = labels[:, None] != labels[None, :]
    same = ~other & (ahead > 0)
    positives = jnp.where(same, ahead, len(z)).argmin(1)
    negatives = jnp.where(other, z @ z.T, -jnp.inf).argmax(1)
    return jnp.stack([rows, positives, negatives]), same.any(1) & other.any(1)


def triplet_loss(triplets: np.ndarray, whole: np.ndarray) -> jl.LossResult:
    """Returns the soft-margin triplet loss and its gradient, computed on the host.

    `whole` masks out the triplets that lack a positive or a negative.
    """
    anchor, positive, negative = triplets
    gap = SHARPNESS * (anchor * (negative - positive)).sum(-1)
    slope = SHARPNESS * expit(gap) * whole
    gradient = slope[:, None] * np.stack([negative - positive, -anchor, anchor])
    return jl.LossResult(np.logaddexp(0, gap) * whole, (gradient, None), count=whole.sum())


def train(model: Encoder, examples: Examples, steps: int, seed: int) -> tuple[float, float]:
    """Trains `model` in place.

    Returns the rows trained per second, and the fraction of the time spent waiting for input.
    """
    optimizer = nnx.Optimizer(
        model, optax.adamw(optax.cosine_decay_schedule(3e-3, steps)), wrt=nnx.Param
    )
    # The model is split once, here, so that NNX does not traverse its modules at every step.
    graph, state = nnx.split((model, optimizer))

    @jax.jit
    def step(state: nnx.State, x: jax.Array, labels: jax.Array) -> tuple[nnx.State, jax.Array]:
        def loss_of(model: Encoder) -> jax.Array:
            z = model(x)
            indices, whole = mine_triplets(z, labels)
            return jl.memory_loss(triplet_loss, jl.batch_reindex(z, indices), whole)

        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(loss_of)(model)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    batch_size = min(128, len(examples[0]))
    loader = jl.DataLoader(examples, batch_size, seed=seed, epochs=None)
    start = time.perf_counter()
    with jl.prefetch_to_device(loader) as batches, tqdm(range(steps), unit="step") as progress:
        for number in progress:
            state, loss = step(state, *next(batches))
            if number % 50 == 0:
                progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    nnx.update((model, optimizer), jax.block_until_ready(state))
    return steps * batch_size / (time.perf_counter() - start), batches.stats.wait_fraction


def embed(model: Encoder, x: np.ndarray) -> np.ndarray:
    """Embeds any number of rows, without dropout."""
    encode = nnx.view(model, deterministic=True)
    loader = jl.DataLoader(x, 4096, shuffle=False, last_batch="keep")
    return np.concatenate([encode(batch) for batch in loader])


def accuracy(model: Encoder, known: Examples, held_out: Examples) -> float:
    """Returns the accuracy on `held_out` of a nearest-neighbour classifier fitted on `known`."""
    neighbours = KNeighborsClassifier(1).fit(embed(model, known[0]), known[1])
    return neighbours.score(embed(model, held_out[0]), held_out[1])


def read_npz(path: Path) -> Examples:
    """Reads the features `x` as a matrix and the labels `y` as a vector from an .npz file.

    Raises a ValueError that names the problem if the file cannot be trained on.
    """
    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is no whole .npz archive; save it with np.savez(path, x=x, y=y)")
    with np.load(path) as archive:
        if not {"x", "y"} <= set(archive):
            raise ValueError(f"it needs the arrays x and y, but has {', '.join(archive) or 'none'}")
        try:
            x, y = np.atleast_1d(archive["x"], archive["y"])
        except ValueError as error:
            raise ValueError(f"{error}; save x.astype(float) and y.astype(str)") from None
    if len(x) != len(y) or len(x) < 10:
        raise ValueError(f"x has {len(x)} rows and y {len(y)}; they need one length, 10 or more")
    if x.dtype.kind not in "biuf" or x.size == 0:
        raise ValueError(f"x must hold real numbers, but is {x.dtype}{list(x.shape)}")
    if y.size != len(y):
        raise ValueError(f"y needs one label a row, but has shape {y.shape}; try y.argmax(1)")
    x, y = x.reshape(len(x), -1).astype(np.float64), y.ravel()
    if (missing := ~np.isfinite(x).all(1) | (y != y)).any():
        raise ValueError(f"row {missing.argmax()} holds NaN or inf; drop or fill such rows")
    if not 2 <= (classes := len(np.unique(y))) <= len(y) / 2:
        raise ValueError(f"y has {classes} values in {len(y)} rows; it needs classes that repeat")
    return x, y


def plot(z: np.ndarray, labels: np.ndarray, path: Path) -> None:
    """Draws up to 2,000 rows of the embedding, flattened by t-SNE."""
    z, labels = z[:2000], labels[:2000]
    points, names = TSNE(perplexity=min(30, len(z) / 3)).fit_transform(z), np.unique(labels)
    figure = Figure(figsize=(6, 5), layout="constrained")
    axes = figure.subplots()
    for name in names:
        axes.plot(*points[labels == name].T, ".", label=str(name))
    axes.set(title="Embedding of the held-out rows (t-SNE)", xticks=[], yticks=[])
    if len(names) <= 10:
        figure.legend(loc="outside right upper")
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    """Runs the demo."""
    parser = argparse.ArgumentParser("python -m jaxlayers.demo", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="FILE.npz", help="arrays x and y to train on")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="where to draw the embedding")
    parser.add_argument("--steps", type=int, default=1500, help="training steps (default: 1500)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the whole run (default: 0)")
    args = parser.parse_args(argv)
    if args.steps < 1 or args.seed < 0:
        parser.error("--steps must be 1 or more, and --seed 0 or more")
    formats = Figure().canvas.get_supported_filetypes()
    if args.plot and not (args.plot.parent.is_dir() and args.plot.suffix[1:].lower() in formats):
        parser.error(f"--plot needs a .png, .pdf or .svg in a folder that exists, got {args.plot}")
    try:
        x, names = read_npz(args.data) if args.data else load_digits(return_X_y=True)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        parser.error(f"cannot train on {args.data}: {error}")

    y = np.unique(names, return_inverse=True)[1].astype(np.int32)
    kept, held = train_test_split(np.arange(len(x)), test_size=0.25, random_state=args.seed)
    # Each feature is divided by its range. Dividing by the standard deviation would blow up a pixel
    # that is nearly always 0.
    spread = np.ptp(x[kept], axis=0)
    x = (4 * (x - x[kept].mean(0)) / np.where(spread, spread, 1)).astype(np.float32)
    known, held_out = (x[kept], y[kept]), (x[held], y[held])

    model = Encoder(x.shape[1], 8, nnx.Rngs(args.seed))
    before = accuracy(model, known, held_out)
    speed, waiting = train(model, known, args.steps, args.seed)
    after = accuracy(model, known, held_out)
    parameters = b"".join(p.tobytes() for p in jax.tree.leaves(nnx.state(model, nnx.Param)))

    print(f"held-out nearest-neighbour accuracy: {before:.1%} before, {after:.1%} after")
    print(f"speed: {speed:,.0f} rows a second, compilation included")
    print(f"waiting for input: {waiting:.1%} of the time")
    print(f"implementation: {jl.available_implementations()[0]}")
    print(f"parameters: sha256 {hashlib.sha256(parameters).hexdigest()[:16]}")
    if args.plot:
        plot(embed(model, held_out[0]), names[held], args.plot)


if __name__ == "__main__":
    main()

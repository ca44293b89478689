"""What memory_loss and host_call add to a jitted value_and_grad, and how fast estimators probe.

The callbacks of the first two tables are trivial NumPy, a sum of squares and a square, so the time
is mostly that of reaching the host. The peers are the same functions behind a hand-written
pure_callback and custom_vjp: one call for the loss, and a pair for the layer. With
gradient="autodiff", a softmax cross-entropy is compared with the same code written inline. Each
timing is a run of steps, each waited for.

The last table times one gradient with the probes made in turn, and with them on 16 threads or in
one vectorized call. The callback that waits sleeps for 20 ms, as for a simulator in another
process. The pendulums are 8, integrated by NumPy in 100 steps. Both ways must give equal gradients.
"""

import functools
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxlayers as jl
from benchmarks.harness import argument_parser, interleave, report


def sum_of_squares(x):
    x = np.asarray(x)
    # Not np.dot, whose BLAS threads would spin on the cores that XLA needs next.
    return np.einsum("ij,ij", x, x), 2 * x


@jax.custom_vjp
def by_hand(x):
    return by_hand_forward(x)[0]


def by_hand_forward(x):
    types = jax.ShapeDtypeStruct((), x.dtype), jax.ShapeDtypeStruct(x.shape, x.dtype)
    return jax.pure_callback(sum_of_squares, types, x)


by_hand.defvjp(by_hand_forward, lambda grad, cotangent: (cotangent * grad,))


def square_vjp(cotangent, x):
    return 2 * np.asarray(cotangent) * np.asarray(x)


def square(x):
    return np.square(np.asarray(x))


@jax.custom_vjp
def layer_by_hand(x):
    return jax.pure_callback(square, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


layer_by_hand.defvjp(
    lambda x: (layer_by_hand(x), x),
    lambda x, dy: (jax.pure_callback(square_vjp, jax.ShapeDtypeStruct(x.shape, x.dtype), dy, x),),
)


def layer(x):
    return jl.host_call(square, x, out_like=x, vjp=square_vjp)


def around(layer):
    return lambda x: (layer(x) ** 2).mean()


def waits(x):
    time.sleep(0.02)
    return (x**2).sum()


def pendulums(constants):
    stiffness, damping = constants[..., 0], constants[..., 1]
    angle, speed = np.ones_like(damping), np.zeros_like(damping)
    for _ in range(100):
        speed = speed - 0.02 * (stiffness * np.sin(angle) + damping * speed)
        angle = angle + 0.02 * speed
    return (angle - 1) ** 2


def compare_probes(name, callback, estimator, way, options, rounds):
    x = jax.random.uniform(jax.random.key(0), (8, 2), minval=0.5, maxval=2)

    def step(gradient):
        key = jax.random.key(0)
        grad = jax.jit(jax.grad(lambda x: jl.memory_loss(callback, x, gradient=gradient, key=key)))
        return functools.partial(grad, x)

    steps = {"in turn": step(estimator()), way: step(estimator(**options))}
    np.testing.assert_allclose(*(function() for function in steps.values()), rtol=1e-4)
    seconds = interleave(steps, rounds)
    return {
        "callback": name,
        "estimator": type(estimator()).__name__,
        "way": way,
        "in turn, ms": 1e3 * seconds["in turn"],
        "that way, ms": 1e3 * seconds[way],
        "times faster": seconds["in turn"] / seconds[way],
    }


def probes(small):
    evolution = functools.partial(jl.EvolutionStrategy, 2 if small else 64)
    rounds, at_once = 1 if small else 15, {"vectorized": True}
    with ThreadPoolExecutor(16) as pool:
        threads = {"executor": pool}
        return [
            compare_probes("waits", waits, evolution, "16 threads", threads, min(rounds, 3)),
            compare_probes("pendulums", pendulums, evolution, "vectorized", at_once, rounds),
            compare_probes(
                "pendulums", pendulums, jl.FiniteDifference, "vectorized", at_once, rounds
            ),
        ]


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)


def compare(peer_name, peer, ours, inputs, steps, rounds, our_name="memory_loss"):
    functions = {
        name: jax.jit(jax.value_and_grad(loss))
        for name, loss in {peer_name: peer, our_name: ours}.items()
    }
    expected, actual = (function(*inputs) for function in functions.values())
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), actual, expected)

    def run(function):
        for _ in range(steps):
            function(*inputs)[1].block_until_ready()

    seconds = interleave({name: functools.partial(run, f) for name, f in functions.items()}, rounds)
    return {
        "floats": f"{inputs[0].size:,}",
        **{f"{name}, µs": 1e6 * total / steps for name, total in seconds.items()},
        "times faster": seconds[peer_name] / seconds[our_name],
    }


def main():
    args = argument_parser(__doc__).parse_args()
    sizes = {(128, 10): 200, (256, 256): 50, (4000, 1000): 2}
    sizes, rounds = ({(128, 10): 2}, 1) if args.small else (sizes, 31)
    host, layers, device = [], [], []
    for shape, steps in sizes.items():
        x = jax.random.normal(jax.random.key(0), shape)
        labels = jax.random.randint(jax.random.key(1), shape[:1], 0, shape[1])
        ours = functools.partial(jl.memory_loss, sum_of_squares)
        host.append(compare("pure_callback by hand", by_hand, ours, (x,), steps, rounds))
        pair = around(layer_by_hand), around(layer)
        layers.append(compare("pure_callback pair", *pair, (x,), steps, rounds, "host_call"))
        traced = functools.partial(jl.memory_loss, cross_entropy, gradient="autodiff")
        inline = lambda *inputs: cross_entropy(*inputs).mean()  # noqa: E731
        device.append(compare("inline", inline, traced, (x, labels), steps, rounds))
    tables = {
        "value_and_grad of a trivial host callback": host,
        "value_and_grad through a trivial host layer": layers,
        'value_and_grad of a cross-entropy with gradient="autodiff"': device,
        "One estimated gradient": probes(args.small),
    }
    report(tables, args.json)


if __name__ == "__main__":
    main()

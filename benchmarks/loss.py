"""What memory_loss adds to a jitted value_and_grad.

The callback is trivial, a sum of squares and its gradient in NumPy, so the time is mostly that of
reaching the host. The peer is the same function behind a hand-written pure_callback and custom_vjp.
With gradient="autodiff", a softmax cross-entropy is compared with the same code written inline.
Each timing is a run of steps, each waited for.
"""

import functools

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


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1)


def compare(peer_name, peer, ours, inputs, steps, rounds):
    functions = {
        name: jax.jit(jax.value_and_grad(loss))
        for name, loss in {peer_name: peer, "memory_loss": ours}.items()
    }
    expected, actual = (function(*inputs) for function in functions.values())
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4), actual, expected)

    def run(function):
        for _ in range(steps):
            function(*inputs)[1].block_until_ready()

    seconds = interleave({name: functools.partial(run, f) for name, f in functions.items()}, rounds)
    return {
        "floats": f"{inputs[0].size:,}",
        **{f"{name} (us)": 1e6 * time / steps for name, time in seconds.items()},
        "times faster": seconds[peer_name] / seconds["memory_loss"],
    }


def main():
    args = argument_parser(__doc__).parse_args()
    sizes = {(128, 10): 200, (256, 256): 50, (4000, 1000): 2}
    sizes, rounds = ({(128, 10): 2}, 1) if args.small else (sizes, 31)
    host, device = [], []
    for shape, steps in sizes.items():
        x = jax.random.normal(jax.random.key(0), shape)
        labels = jax.random.randint(jax.random.key(1), shape[:1], 0, shape[1])
        ours = functools.partial(jl.memory_loss, sum_of_squares)
        host.append(compare("pure_callback by hand", by_hand, ours, (x,), steps, rounds))
        traced = functools.partial(jl.memory_loss, cross_entropy, gradient="autodiff")
        inline = lambda *inputs: cross_entropy(*inputs).mean()  # noqa: E731
        device.append(compare("inline", inline, traced, (x, labels), steps, rounds))
    tables = {
        "value_and_grad of a trivial host callback": host,
        'value_and_grad of a cross-entropy with gradient="autodiff"': device,
    }
    report(tables, args.json)


if __name__ == "__main__":
    main()

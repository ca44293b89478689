"""Three losses that JAX cannot express train a Flax model each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from scipy.integrate import solve_ivp
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

import jaxlayers as jl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_promotion")]


def train(loss, params, batches, learning_rate):
    optimizer = optax.adam(learning_rate)

    @jax.jit
    def step(params, state, batch):
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for batch in batches:
        params, state = step(params, state, batch)
    return params


def test_set_prediction_with_the_hungarian_algorithm():
    rng = np.random.default_rng(0)
    corners = np.float32([[0, 1], [-1, -1], [1, -1]])

    def triangles(count):
        centres = rng.standard_normal((count, 2), np.float32)
        order = rng.permuted(np.tile(np.arange(3), (count, 1)), axis=1)
        return centres, centres[:, None] + corners[order]

    def matched(predicted, points):
        errors = np.empty_like(predicted)
        for i, (guess, truth) in enumerate(zip(predicted, points, strict=True)):
            _, partners = linear_sum_assignment(((guess[:, None] - truth) ** 2).sum(-1))
            errors[i] = guess - truth[partners]
        return (errors**2).sum((1, 2)), (2 * errors, None)

    model = linen.DenseGeneral((3, 2))
    params = train(
        lambda params, x, points: jl.memory_loss(matched, model.apply(params, x), points),
        model.init(jax.random.key(0), corners),
        (triangles(16) for _ in range(200)),
        0.05,
    )
    # The points come in random order, so a loss without matching would learn only their centre.
    centres, points = triangles(50)
    predicted = np.asarray(model.apply(params, centres))
    distances = np.linalg.norm(points[:, :, None] - predicted[:, None], axis=-1)
    assert distances.min(-1).max() < 0.05


def test_policy_gradient_with_prioritized_replay():
    # A cart on a line is pushed left or right ten times, and is rewarded for staying near zero.
    starts = np.linspace(-2, 2, 32, dtype=np.float32)
    replay = {"priorities": np.full(len(starts), 9.0), "visits": np.zeros(len(starts), int)}
    rng = np.random.default_rng(0)
    model = linen.Dense(2, kernel_init=linen.initializers.zeros)

    @jax.jit
    def roll_out(params, start, key):
        def push(position, key):
            action = jax.random.categorical(key, model.apply(params, position[:, None]))
            moved = position + 0.2 * (2 * action - 1)
            return moved, (position, action, jnp.abs(position) - jnp.abs(moved))

        end, history = jax.lax.scan(push, start, jax.random.split(key, 10))
        return *history, end

    def reinforce(logits, actions, rewards, episodes, user_state):
        advantages = np.cumsum(rewards[::-1], axis=0)[::-1]
        advantages = advantages - advantages.mean(1, keepdims=True)
        user_state["priorities"][episodes] = 0.1 + np.abs(rewards.sum(0))
        np.add.at(user_state["visits"], episodes, 1)
        # The gradient of log-probabilities: no derivative of the loss that is reported.
        grad = (softmax(logits, -1) - np.eye(2)[actions]) * advantages[..., None]
        return -rewards.sum(0), (grad, None, None, None)

    def loss(params, episodes, key):
        states, actions, rewards, _ = roll_out(params, jnp.asarray(starts)[episodes], key)
        logits = model.apply(params, states[..., None])
        return jl.memory_loss(reinforce, logits, actions, rewards, episodes, user_state=replay)

    def batches():
        for key in jax.random.split(jax.random.key(0), 100):
            jax.effects_barrier()
            chances = replay["priorities"] / replay["priorities"].sum()
            yield rng.choice(len(starts), 16, p=chances), key

    untrained = model.init(jax.random.key(0), starts[:, None])
    trained = train(loss, untrained, batches(), 0.1)
    jax.effects_barrier()
    before, after = (
        np.abs(roll_out(params, starts, jax.random.key(1))[-1]).mean()
        for params in (untrained, trained)
    )
    assert after < 0.3 < 0.8 < before
    assert replay["visits"].sum() == 100 * 16
    # Far starts have the most to gain, so the priorities must have favoured them.
    assert replay["visits"][abs(starts) > 1].sum() > 1.5 * replay["visits"][abs(starts) < 1].sum()


@pytest.mark.parametrize(
    "estimator",
    [jl.FiniteDifference(independent=True), jl.EvolutionStrategy(2, 0.02, independent=True)],
    ids=["differences", "evolution"],
)
def test_fitting_through_an_ode_solver(estimator):
    def swing(constants):
        stiffness, damping = constants.T

        def slope(_, state):
            angle, speed = state.reshape(2, -1)
            return np.concatenate([speed, -stiffness * np.sin(angle) - damping * speed])

        start = np.repeat([1.0, 0.0], len(constants))
        solution = solve_ivp(slope, (0, 3), start, t_eval=[0.75, 1.5, 2.25, 3], rtol=1e-4)
        return solution.y[: len(constants)]

    def misfit(constants, observed):
        return ((swing(constants) - observed) ** 2).sum(1)

    designs = np.linspace(-1, 1, 8, dtype=np.float32)[:, None]
    truth = np.hstack([1.5 + 0.4 * designs, 0.5 - 0.2 * designs])
    observed = swing(truth)
    model = linen.Dense(2, kernel_init=linen.initializers.zeros, bias_init=linen.initializers.ones)

    def loss(params, key):
        constants = model.apply(params, designs)
        return jl.memory_loss(misfit, constants, observed, gradient=estimator, key=key)

    keys = [(key,) for key in jax.random.split(jax.random.key(0), 120)]
    params = train(loss, model.init(jax.random.key(0), designs), keys, 0.04)
    np.testing.assert_allclose(model.apply(params, designs), truth, atol=0.03)

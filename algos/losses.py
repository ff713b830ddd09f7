"""Targets and losses that algorithms share. Each returns one value per sample unless it says otherwise."""

import chex
import jax
import jax.numpy as jnp
import optax
from jax import Array

KERNELS = ("laplacian", "gaussian")


def td_target(rewards: Array, terminals: Array, next_values: Array, discount: float) -> Array:
    """r + discount * V(s'), with nothing after a terminal. A timeout is not a terminal."""
    chex.assert_equal_shape([rewards, terminals, next_values])
    return rewards + discount * (1 - terminals) * next_values


def n_step_return(rewards: Array, terminals: Array, valid: Array, discount: float) -> tuple[Array, Array, Array]:
    """Sums windows of shape (batch, time) up to their first terminal or last valid step.

    Returns the discounted sum, the weight of the value after it, and the time index of the last step summed.
    """
    chex.assert_equal_shape([rewards, terminals, valid])
    after_terminal = jnp.cumsum(terminals, -1) - terminals > 0
    counted = jnp.cumprod(valid & ~after_terminal, -1)
    steps = counted.sum(-1)
    total = (counted * discount ** jnp.arange(rewards.shape[-1]) * rewards).sum(-1)
    return total, discount**steps * (1 - (counted * terminals).sum(-1)), steps - 1


def lambda_return(
    rewards: Array, terminals: Array, valid: Array, next_values: Array, discount: float, decay: float
) -> Array:
    """The TD(λ) return of each window's first step. It bootstraps in full after the last valid one."""
    chex.assert_equal_shape([rewards, terminals, valid, next_values])
    goes_on = jnp.pad(valid[:, 1:], ((0, 0), (0, 1)))

    def back(later: Array, step: tuple[Array, ...]) -> tuple[Array, None]:
        reward, terminal, value, goes_on = step
        return td_target(reward, terminal, jnp.where(goes_on, value + decay * (later - value), value), discount), None

    steps = rewards.T, terminals.T, next_values.T, goes_on.T
    return jax.lax.scan(back, jnp.zeros(len(rewards)), steps, reverse=True)[0]


@jax.jit
def sums_to_go(rewards: Array, continues: Array) -> Array:
    """Each row's reward plus all that follow it, while each row `continues` into the next."""
    chex.assert_equal_shape([rewards, continues])

    def back(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        total = row[0] + jnp.where(row[1], later, 0)
        return total, total

    return jax.lax.scan(back, jnp.float32(0), (rewards, continues), reverse=True)[1]


def critic_loss(q_values: Array, targets: Array) -> Array:
    """A scalar: each member's mean squared error, summed over an ensemble of shape (members, batch)."""
    chex.assert_shape(q_values, (None, *targets.shape))
    return jnp.square(q_values - jax.lax.stop_gradient(targets)).sum(0).mean()


def expectile_loss(errors: Array, expectile: float) -> Array:
    """Squared error that weighs underestimates, where target - prediction > 0, by `expectile`."""
    chex.assert_rank(expectile, 0)
    return jnp.where(errors > 0, expectile, 1 - expectile) * jnp.square(errors)


def advantage_weights(advantages: Array, beta: float, max_weight: float) -> Array:
    """min(exp(beta * A), max_weight), held constant."""
    chex.assert_rank([beta, max_weight], 0)
    return jax.lax.stop_gradient(jnp.minimum(jnp.exp(beta * advantages), max_weight))


def effective_share(weights: Array) -> Array:
    """A scalar: the weights' effective sample size as a share of the batch. It is 1 if they are equal."""
    return weights.mean() ** 2 / ((weights**2).mean() + 1e-30)


def relative_value(q_values: Array) -> Array:
    """A scalar: the mean value over its mean size, which is held constant. The rewards' units cancel."""
    return q_values.mean() / (jax.lax.stop_gradient(jnp.abs(q_values).mean()) + 1e-8)


def mean_discrepancy(first: Array, second: Array, kernel: str, width: float) -> Array:
    """The MMD between two sets of draws of shape (draws, batch, dimensions). Pairs of a draw with itself count."""
    chex.assert_rank([first, second], 3)
    chex.assert_equal_shape_suffix([first, second], 2)

    def mean_kernel(left: Array, right: Array) -> Array:
        offsets = left[:, None] - right
        distances = (jnp.abs(offsets) if kernel == "laplacian" else jnp.square(offsets)).sum(-1)
        return jnp.exp(-distances / width).mean((0, 1))

    squared = mean_kernel(first, first) + mean_kernel(second, second) - 2 * mean_kernel(first, second)
    return jnp.sqrt(jnp.maximum(squared, 0) + 1e-6)


def soft_maximum(q_values: Array, log_densities: Array, temperature: float) -> Array:
    """Estimates T log ∫ exp(Q/T) da from proposals along axis -2, drawn with these log-densities."""
    chex.assert_equal_shape_suffix([q_values, log_densities], 2)
    weighted = q_values / temperature - jax.lax.stop_gradient(log_densities)
    return temperature * (jax.nn.logsumexp(weighted, -2) - jnp.log(q_values.shape[-2]))


def conservative_gap(q_values: Array, logged_q_values: Array) -> Array:
    """CQL's penalty for discrete actions: logsumexp over the last axis, less the logged action's value."""
    chex.assert_shape(logged_q_values, q_values.shape[:-1])
    return jax.nn.logsumexp(q_values, -1) - logged_q_values


def temperature_loss(log_temperature: Array, log_probs: Array, target_entropy: float) -> Array:
    """A scalar whose descent raises SAC's temperature while the policy's entropy is below the target."""
    return -log_temperature * jax.lax.stop_gradient(log_probs.mean() + target_entropy)


def regression_loss(errors: Array, huber: bool) -> Array:
    """Half the squared error or, with `huber`, linear beyond 1: steadier, but biased where targets are noisy."""
    return optax.huber_loss(errors) if huber else optax.l2_loss(errors)


def quantile_loss(quantiles: Array, targets: Array) -> Array:
    """Regresses N quantiles at (i + 0.5) / N on target samples: summed over quantiles, averaged over samples."""
    chex.assert_rank([quantiles, targets], 2)
    errors = jax.lax.stop_gradient(targets)[:, None, :] - quantiles[:, :, None]
    levels = (jnp.arange(quantiles.shape[-1])[:, None] + 0.5) / quantiles.shape[-1]
    return (jnp.abs(levels - (errors < 0)) * optax.huber_loss(errors)).mean(-1).sum(-1)


def project_onto(support: Array, atoms: Array, probabilities: Array) -> Array:
    """Shares each atom's mass between its two neighbours on an evenly spaced support. No mass is lost."""
    chex.assert_equal_shape([atoms, probabilities])
    distances = jnp.abs(atoms.clip(support[0], support[-1])[..., None, :] - support[:, None])
    return ((1 - distances / (support[1] - support[0])).clip(0) * probabilities[..., None, :]).sum(-1)


def logged_mean(values: Array, fresh: Array | None) -> Array:
    """The mean over the steps that are not `fresh`. A greedy policy that cloned its own would keep its mistakes."""
    return values.mean() if fresh is None else jnp.where(fresh, 0, values).sum() / jnp.maximum((~fresh).sum(), 1)

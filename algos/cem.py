"""The cross-entropy method (Rubinstein, 1999), on a batch of problems at once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

type Search = tuple[Array, Array, Array, Array]


def maximise(
    score: Callable[[Array], Array], mean: Array, deviation: Array, key: Array, rounds: int, samples: int, elites: int
) -> Array:
    """The best point seen in [-1, 1], for each row of `mean`. Every round refits a Gaussian to its `elites`.

    `score` maps points of shape (samples, batch, ...) to (samples, batch). All rows share their noise, so that a
    row's answer does not depend on its place in the batch.
    """

    def one_round(search: Search, noise: Array) -> tuple[Search, None]:
        mean, deviation, best, best_score = search
        points = (mean + deviation * noise).clip(-1, 1)
        scores, order = jax.lax.top_k(score(points).T, min(elites, samples))
        kept = points[order, jnp.arange(len(mean))[:, None]]
        best = jax.vmap(jnp.where)(scores[:, 0] > best_score, kept[:, 0], best)
        return (kept.mean(1), kept.std(1), best, jnp.maximum(scores[:, 0], best_score)), None

    noise = jax.random.normal(key, (rounds, samples, 1, *mean.shape[1:]))
    start = mean, jnp.broadcast_to(deviation, mean.shape).astype(mean.dtype), mean, jnp.full(len(mean), -jnp.inf)
    return jax.lax.scan(one_round, start, noise)[0][2]

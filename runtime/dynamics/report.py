"""How far a model can be trusted: its errors on logged steps, and whether its uncertainty shows them."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from offrl.algos.model_based.model import UNCERTAINTIES, Model
from offrl.data import Batch
from offrl.data.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HORIZON, MAX_ROWS, MAX_STARTS, BINS = 20, 50_000, 500, 10
SHOWN_STEPS = (1, 2, 5, 10, 20)


@dataclasses.dataclass(frozen=True)
class Report:
    """Errors are root mean squares of the elites' mean prediction, in standard deviations of the training log."""

    steps: int = 0
    reward_error: float = 0.0  # as a share of the rewards' root mean square
    # After each number of steps along the logged actions, and that of predicting that nothing changes.
    errors: list[float] = dataclasses.field(default_factory=list)
    drifts: list[float] = dataclasses.field(default_factory=list)
    # By the uncertainty's name: its rank correlation with the one-step error, and that error in each tenth of it.
    correlations: dict[str, float] = dataclasses.field(default_factory=dict)
    errors_by_uncertainty: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # Termination is judged on the predicted next observation, as it is in a rollout.
    termination_accuracy: float = 1.0
    endings: int = 0
    endings_caught: int = 0

    def __str__(self) -> str:
        shown = [step for step in SHOWN_STEPS if step <= len(self.errors)]
        growth = (f"  after {n}: {self.errors[n - 1]:.3g} ({self.drifts[n - 1]:.3g} if nothing changed)" for n in shown)
        ranks = ", ".join(f"{name} {value:.2f}" for name, value in self.correlations.items())
        return "\n".join(
            [
                f"On {self.steps:,} steps, rewards are off by {self.reward_error:.1%} of their size.",
                *(["Observations are off by this many standard deviations:", *growth] if shown else []),
                f"Rank correlation of the uncertainty with the error: {ranks or 'neither varies'}.",
                f"Termination is right on {self.termination_accuracy:.2%} of steps, and catches "
                f"{self.endings_caught:,} of {self.endings:,} endings.",
            ]
        )

    def plot(self) -> Figure:
        from matplotlib.figure import Figure

        figure, steps = Figure(figsize=(8, 3), layout="constrained"), np.arange(len(self.errors)) + 1
        growth = figure.add_subplot(1, 2, 1, xlabel="steps along the logged actions", ylabel="error (std)")
        growth.plot(steps, self.errors, ".-", label="the model")
        growth.plot(steps, self.drifts, "--", color="grey", label="no change")
        tracking = figure.add_subplot(1, 2, 2, xlabel="tenth of the uncertainty", ylabel="one-step error")
        for name, errors in self.errors_by_uncertainty.items():
            tracking.plot(np.arange(len(errors)) + 1, errors, ".-", label=name)
        for axes in (axes for axes in (growth, tracking) if axes.lines):
            axes.legend()
        return figure


def measure(model: Model, log: Table, chosen: np.ndarray) -> Report:
    """On the `chosen` rows of the log. No run of steps leaves them."""
    from scipy.stats import spearmanr

    known, rng = log.successors != np.arange(log.capacity), np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(chosen & (known | log.terminals)))[:MAX_ROWS]
    squares, endings, uncertainties = jax.device_get(_one_step(model, log, rows))
    squares = squares * (known[rows, None] | (np.arange(squares.shape[1]) == 0))
    sizes, terminals = np.sqrt(squares.mean(-1)), log.terminals[rows]
    varied = {name: values for name, values in uncertainties.items() if np.ptp(values) and np.ptp(sizes)}
    errors, drifts, counts = jax.device_get(_open_loop(model, log, rows[:MAX_STARTS], chosen & known))
    errors, drifts = (np.sqrt(total[counts > 0] / counts[counts > 0]).tolist() for total in (errors, drifts))
    return Report(
        len(rows),
        float(np.sqrt(squares[:, 0].mean())),
        errors,
        drifts,
        correlations={name: float(spearmanr(values, sizes).statistic) for name, values in varied.items()},
        errors_by_uncertainty={
            name: [float(part.mean()) for part in np.array_split(sizes[values.argsort()], min(BINS, len(rows)))]
            for name, values in varied.items()
        },
        termination_accuracy=float((endings == terminals).mean()),
        endings=int(terminals.sum()),
        endings_caught=int((endings & terminals).sum()),
    )


@jax.jit
def _one_step(model: Model, log: Table, rows: Array) -> tuple[Array, Array, dict[str, Array]]:
    batch = log.read(rows)
    forecasts = {name: model.forecast(batch.observations, batch.actions, None, name) for name in UNCERTAINTIES}
    outcomes = forecasts["deviation"].means
    squares = jnp.square(outcomes - jnp.column_stack([batch.rewards, batch.next_observations]))
    endings = model.flags(batch.observations, batch.actions, outcomes[:, 1:])[0] > 0.5
    return squares, endings, {name: forecast.uncertainties for name, forecast in forecasts.items()}


@jax.jit
def _open_loop(model: Model, log: Table, starts: Array, allowed: Array) -> Any:
    """After each step: the summed squared errors, the same for standing still, and how many runs got that far."""
    rows, inside = log.neighbours(starts, jnp.arange(HORIZON)[:, None])
    runs = log.read(rows)._replace(valid=jnp.cumprod(inside & allowed[rows], 0) > 0)

    def step(observations: Array, logged: Batch) -> tuple[Array, tuple[Array, ...]]:
        assert logged.valid is not None
        predicted = model.forecast(observations, logged.actions).means[:, 1:].clip(model.low[1:], model.high[1:])
        squares = (jnp.square(guess - logged.next_observations).mean(-1) for guess in (predicted, runs.observations[0]))
        return predicted, (*(each.sum(where=logged.valid) for each in squares), logged.valid.sum())

    return jax.lax.scan(step, runs.observations[0], runs)[1]

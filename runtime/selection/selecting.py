"""`offrl.select`: checks the request, and runs the search or opens its stored result."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offrl.algos.settings import with_settings
from offrl.data import Dataset
from offrl.data.dataset import check_plain
from offrl.data.errors import OffrlError
from offrl.data.propensities import CURE
from offrl.data.sampling import Sampling
from offrl.runtime.devices import trees
from offrl.runtime.ope.estimation import Options
from offrl.runtime.ope.scope import scope_of
from offrl.runtime.selection import own
from offrl.runtime.selection.constraints import Constraints
from offrl.runtime.selection.search import Search
from offrl.runtime.selection.selection import CANDIDATES, Selection, claimed, finished
from offrl.runtime.storage import holding
from offrl.runtime.training.sources import check_data

MIN_EPISODES, MAX_ACTIONS, MAX_EPISODE_STEPS = 10, 1000, 10_000


def select(
    data: Dataset,
    discount: float | None = None,
    budget_minutes: float = 10,
    *,
    candidates: Mapping[str, Any] | None = None,
    costs: Mapping[Any, float] | None = None,
    budget: float | None = None,
    max_share: Mapping[Any, float] | None = None,
    max_change: float | Sequence[float] | None = None,
    forbid: Mapping[Any, str | bool] | None = None,
    latest: float | None = None,
    workdir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Selection:
    """Finds the best of several methods on a log, and says whether it beats the logged behaviour.

    Args:
        data: the whole log. Each fifth of it tests what was learned from the rest.
        discount: by default 1 where episodes terminate, and 0.99 where they are cut.
        budget_minutes: on two cores. It sizes the training of networks.
        candidates: your own, by name: policies, functions of rows, or models with `predict`, made without this log.
        costs: by action. They are taken off the rewards.
        budget: the most that an average decision may cost.
        max_share: by action, the most of all decisions that it may take.
        max_change: how far a continuous action may be from the usual one for its row.
        forbid: by action, the rows in which it is forbidden, such as {"voucher": "age < 18"}.
        latest: tests on this share of the log, the latest by the role time, and learns from the rest.
        workdir: where to write result.json, policy/, rules/ and report.html, and to resume from.
        seed: of the folds and of all that is trained.
        progress: whether to show progress on standard error.
    """
    _check(data, budget_minutes)
    options = with_settings(Options(), {"discount": discount, "seed": seed})
    options = dataclasses.replace(options, discount=scope_of(data, options.discount).discount)
    constraints = Constraints.checked(data, costs, budget, max_share, max_change, forbid)
    theirs = own.check(candidates, constraints)
    with holding.entered(workdir) as folder:
        net = constraints.applied(data)
        search = Search(
            net, _by_time(net, latest), options, constraints, theirs, budget_minutes, folder and folder / CANDIDATES
        )

        plan: dict[str, Any] = {
            "data_hash": data.hash,
            "discount": options.discount,
            "seed": options.seed,
            "minutes": budget_minutes,
        }
        plan |= {"actions": str(data.action_space), "latest": latest, "candidates": search.own_digests or None}
        plan |= {name: value if value != () else None for name, value in vars(constraints).items()}
        units = {
            name: each for name, each in (("groups", data.groups), ("times", latest and data.times)) if each is not None
        }
        with claimed(folder, plan | {"units": trees.digest(units) if units else None}):
            if folder is not None and (stored := finished(folder, theirs)):
                return stored
            selection = search.run(progress)
            if folder is not None:
                selection.save(folder)
    return selection


def _check(data: Any, budget_minutes: Any) -> None:
    check_plain(data, "select")
    if not isinstance(budget_minutes, numbers.Real) or not 0 < float(budget_minutes) < math.inf:
        raise OffrlError(f"budget_minutes must be a number above 0, not {budget_minutes!r}.")
    if data.action_space.size > MAX_ACTIONS:
        raise OffrlError(f"select takes at most {MAX_ACTIONS:,} actions, not {data.action_space.size:,}; group them.")
    if (longest := data.episode_lengths.max()) > MAX_EPISODE_STEPS:
        raise OffrlError(
            f"select takes episodes of at most {MAX_EPISODE_STEPS:,} steps, not {longest:,}; check the role episode, "
            "or cut them with timeouts."
        )
    _check_size(data)
    check_data("select", Sampling("episodes"), data, 1)
    if data.propensity_fault:
        raise OffrlError(f"The {data.propensity_fault}; {CURE}.")


def _check_size(data: Dataset, part: str = "") -> None:
    if (count := data.units.max() + 1) < MIN_EPISODES:
        unit = "episode" if data.groups is None else "group"
        raise OffrlError(f"select splits by {unit} and needs at least {MIN_EPISODES}{part}, not {count}; log more.")


def _by_time(data: Dataset, latest: Any) -> tuple[Dataset, Dataset] | None:
    """The earlier episodes and the latest. Those that began at one time stay together."""
    if latest is None:
        return None
    if not isinstance(latest, numbers.Real) or not 0 < float(latest) < 1:
        raise OffrlError(f"latest must be a share of the log between 0 and 1, not {latest!r}.")
    if data.times is None or not np.ptp(data.times):
        raise OffrlError("latest needs episodes that began at different times; give the log's dates the role time.")
    late = data.times >= max(np.quantile(data.times, 1 - float(latest), method="higher"), data.times.min() + 1)
    earlier, later = data.take(np.flatnonzero(~late)), data.take(np.flatnonzero(late))
    _check_size(earlier, " before the latest part")
    _check_size(later, " in the latest part")
    return earlier, later

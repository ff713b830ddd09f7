"""Reads the many ways in which array files mark episodes, and asks where a file leaves their ending open."""

from typing import Any

import numpy as np

from offrl.data import boundaries, columns
from offrl.data.errors import OffrlError
from offrl.data.readers.names import LISTS, Columns

type Options = dict[str, Any]


def read_episodes(found: Columns, options: Options) -> Options:
    """The options with `terminals` and `timeouts` added. Rows that are no steps are taken out of `found`."""
    boundaries.check_ending(options.get("ending"))
    _order_by_episode(found)
    if (marked := _marked_ends(found)) is not None:
        _spread_over_steps(found, marked)
        found["marked"] = marked
    if found.keys() >= {"terminals", "terminated"}:  # then the first only end episodes
        found["marked"] = found.flags("marked") | found.flags("terminals")
        del found["terminals"]
    if "discounts" in found:
        _discounts_as_masks(found)
    if _is_ogbench(found, options):
        found["masks"] = np.ones(found.steps, bool)  # there is no task to be done
    _separate_final_observations(found)

    cut = found.flags("cut")
    flagged, timeouts = found.flags("terminals") | found.flags("terminated"), found.flags("timeouts") | cut
    stated = found.flags("dones") | found.flags("marked") | timeouts
    ends = stated | flagged | found.flags("stream_ends")
    if "masks" in found and ("terminated" in found or found.keys() >= {"terminals", "timeouts"}):
        if np.array_equal(found.flags("masks"), ~flagged):
            del found["masks"]
        else:
            found.decline("masks")
    if "masks" in found:
        if "rewards" in found and (flagged & found.flags("masks")).any():
            found.remarks.append(f"Terminals only end episodes; the task is done where {found.names['masks']} are 0.")
        # A task can be done long before its trajectory ends, as in OGBench.
        alone = not found.keys() & {"terminals", "dones", "marked"}
        settled = {"terminals": ~found.flags("masks") & ~cut, "episode_ends": "any" if alone else "timeouts"}
        return settled | {"timeouts": ends if ends.any() else None} | options
    if found.keys() & {"terminals", "terminated"}:
        return _with_terminals(found, flagged & ~cut, stated, options)
    if "dones" in found and found.keys() & {"timeouts", "cut"}:
        return {"terminals": found.flags("dones") & ~timeouts, "timeouts": ends} | options
    if found.keys() & {"dones", "marked"} and not found.keys() & {"timeouts", "cut"}:
        return _unexplained(found, stated, ends, options)
    if "marked" in found:
        found.remarks.append("The file has no terminals, so an episode that ends with no timeout counts as terminated.")
        return {"terminals": np.append((stated & ~timeouts)[:-1], False), "timeouts": ends} | options
    return {"timeouts": ends if ends.any() or "timeouts" in found else None} | options


def _with_terminals(found: Columns, terminals: np.ndarray, stated: np.ndarray, options: Options) -> Options:
    declared = options.keys() & {"time_limit", "ending"}
    if not found.keys() & {"timeouts", "cut", "dones", "marked"}:
        if not declared and "next_observations" not in found:
            found.remarks.append("The file has no timeouts; if a time limit cut its episodes, pass time_limit.")
        return {"terminals": terminals, "timeouts": found.get("stream_ends")} | options
    ends = stated | found.flags("stream_ends")
    listed = found.names.get("terminals") == "terminal" and found.keys() & {"episode_lengths", "indices", "starts"}
    # The `imitation` library and Berkeley's CS285 set this flag at the time limit too.
    if listed and not declared and "timeouts" not in found and (limit := boundaries.lengths_of(ends).max()) > 1:
        options = options | {"time_limit": int(limit)}
        found.remarks.append(f"Episodes of {limit} steps count as cut by a time limit, not as terminated.")
    return {"terminals": terminals, "timeouts": ends} | options


def _unexplained(found: Columns, stated: np.ndarray, ends: np.ndarray, options: Options) -> Options:
    """For a file that says where episodes end, but not how."""
    closed = np.append(ends[:-1], True)
    options, lengths = dict(options), boundaries.lengths_of(closed)
    ending, longest = options.pop("ending", None), int(lengths.max())
    if ending is None and "time_limit" not in options:
        if "dones" in found and (longest == 1 or np.count_nonzero(lengths[stated[closed]] == longest) < 2):
            if longest > 1:
                found.remarks.append("The episodes' lengths show no time limit, so every done counts as terminal.")
        elif "rewards" not in found:
            ending = "timeout"
            found.remarks.append("The file does not say how its episodes end; without rewards, they count as cut.")
        else:
            raise OffrlError(
                "the file says where its episodes end, but not whether they terminated or were cut; pass "
                f"time_limit={longest} if those of {longest} steps were cut and the others terminated, "
                "ending='terminal' if all terminated, or ending='timeout' if all were cut."
            )
    # Loggers that flag only terminations leave it to the time limit to part the other episodes.
    unparted = "time_limit" in options and ending is None and not found.keys() & {"marked", "stream_ends"}
    return {"terminals": stated & (ending != "timeout"), "timeouts": None if unparted else ends} | options


def _order_by_episode(found: Columns) -> None:
    """Brings each episode's rows together, where ids and step counters say how."""
    if "counters" in found and found["counters"].dtype.kind not in "iuf":
        found.decline("counters")
    if "ids" not in found or "stream_ends" in found:
        return
    if found["ids"].dtype.kind == "f":
        columns.as_float32(found["ids"], found.names["ids"])  # refuses gaps
    _, first, ids = np.unique(found["ids"].ravel(), return_index=True, return_inverse=True)
    if "counters" in found:
        counters = found["counters"].ravel()
        order = np.lexsort([counters, first[ids]])
        if ((np.diff(ids[order]) != 0) | (np.diff(counters[order]) != 0)).all():
            found.keep(order)
    elif np.count_nonzero(np.diff(ids)) >= len(first):
        if "next_observations" not in found:
            raise OffrlError(
                f"the rows of an episode in {found.names['ids']!r} are not together; sort them, "
                "give each episode an id of its own, or add an array named 'step' that orders them."
            )
        found.decline("ids")


def _marked_ends(found: Columns) -> np.ndarray | None:
    """The last steps by every array that only divides the rows into episodes, or None without one."""
    steps, marks = found.steps, []
    for role in found.keys() & {"starts", "is_first", *LISTS}:
        if found[role].dtype.kind not in "biuf":
            raise OffrlError(f"{found.names[role]} must be numbers; fix or remove that array.")
    for role in ("starts", "is_first"):
        if role in found and len(found[role]) == steps:
            marks.append(np.append(found.flags(role)[1:], True))
        elif role in found:  # the rows' numbers
            marks.append(_ends_at(np.append(found[role][found[role] != 0], steps), steps, found.names[role]))
            del found[role]
    if "ids" in found:
        ids = found["ids"].ravel()
        marks.append(np.append(ids[1:] != ids[:-1], True))
    if "counters" in found:
        counters = found["counters"].ravel()
        restarts = counters[1:] <= counters[:-1]
        counts = restarts.any() and (counters[1:][restarts] == counters.min()).all() and counters.max() > counters.min()
        if counts and not _contradicts_flags(found, restarts):
            marks.append(np.append(restarts, True))
        elif "ids" not in found:
            found.decline("counters")
    if "episode_lengths" in found:
        marks.append(_ends_at(found["episode_lengths"].cumsum(), steps, "episode_lengths"))
    if "indices" in found:
        marks.append(_ends_at(np.append(found["indices"], steps), steps, "indices"))
    if "episode_ends" in found:
        listed = found["episode_ends"].ravel()
        as_flags = len(listed) == steps and listed.max() <= 1
        marks.append(listed.astype(bool) if as_flags else _ends_at(listed, steps, "episode_ends"))
    if marks and "stream_ends" in found:
        marks = [mark & ~found["stream_ends"] for mark in marks]  # a stream stops wherever recording did
    marks += [found.flags(role) for role in ("is_last", "episode_terminals") if role in found]
    ends = np.any(marks, axis=0) if marks else None
    if "episode_returns" in found and (ends is None or found["episode_returns"].size != ends.sum()):
        found.decline("episode_returns")
    return ends


def _contradicts_flags(found: Columns, restarts: np.ndarray) -> bool:
    """A counter of steps starts again after every timeout. Beside both kinds of flag, it does so nowhere else."""
    roles = [role for role in ("terminals", "terminated", "timeouts") if len(found.get(role, ())) == found.steps]
    if "timeouts" not in roles:
        return False
    flagged = np.any([found.flags(role) for role in roles], 0)[:-1]
    return bool((found.flags("timeouts")[:-1] & ~restarts).any() or (len(roles) > 1 and (restarts & ~flagged).any()))


def _ends_at(stops: np.ndarray, steps: int, name: str) -> np.ndarray:
    if not stops.size or stops[-1] != steps or (np.diff(stops, prepend=0) < 1).any():
        raise OffrlError(f"{name} do not divide the {steps} steps into episodes; fix or remove that array.")
    ends = np.zeros(steps, bool)
    ends[stops.astype(int) - 1] = True
    return ends


def _spread_over_steps(found: Columns, ends: np.ndarray) -> None:
    """Moves flags that come one for each episode to the episodes' last steps."""
    for role in found.keys() & {"terminals", "terminated", "timeouts", "dones"}:
        if len(found[role]) == ends.sum():
            flags = ends.copy()
            flags[ends] = columns.flags(found[role], found.names[role], len(found[role]))
            found[role] = flags


def _discounts_as_masks(found: Columns) -> None:
    if found.keys() & {"masks", "terminated"}:
        found.decline("discounts")
        return
    discounts = columns.per_step(found["discounts"], found.names["discounts"], found.steps)
    # The learner's own constant says nothing of ends, and neither does a price cut that is 0 in the midst of episodes.
    ends = found.flags("terminals") | found.flags("timeouts") | found.flags("dones") | found.flags("marked")
    if "terminals" in found and (discounts.all() or (~ends & (discounts == 0)).any()):
        found.decline("discounts")
    else:
        found["masks"], found.names["masks"] = discounts != 0, found.names["discounts"]


def _is_ogbench(found: Columns, options: Options) -> bool:
    """Whether these are trajectories without a task, whose `terminals` only part them. Adds a raw file's `valids`."""
    others = {"rewards", "masks", "terminated", "timeouts", "cut", "dones", "marked"}
    if found.names.get("terminals") != "terminals" or found.keys() & others or "time_limit" in options:
        return False
    if "valids" in found:
        return True
    ends = found.flags("terminals")
    if not (ends[-1] and "qpos" in found.arrays):
        return False
    if "next_observations" not in found:
        found["valids"], found.names["valids"] = ~ends, "terminals"
    if "ending" not in options:
        found.remarks.append(boundaries.NO_TASK)
    return True


def _separate_final_observations(found: Columns) -> None:
    """Takes out padding, and the rows that hold only an episode's final observation."""
    if "valids" in found:
        valid = found.flags("valids")
        if not valid.any():
            raise OffrlError(f"{found.names['valids']} leave no row that is a step; fix or remove that array.")
        closing = ~valid & np.append(False, valid[:-1])
        flagged = found.flags("terminals")[~valid].all() or np.array_equal(closing, ~valid)
        if flagged and not valid[-1] and "next_observations" not in found:
            _close(found, valid, closing)
        elif not valid.all():
            found.remarks.append(f"Rows that valids mark with 0 were left out: {np.count_nonzero(~valid):,}.")
            found["stream_ends"] = found.flags("stream_ends") | np.append(closing[1:], False)
            found.keep(np.flatnonzero(valid))
    elif found.keys() & {"is_first", "is_last"} and "next_observations" not in found and "marked" in found:
        last = np.append(found.flags("marked")[:-1], True)
        first = np.roll(last, 1)
        # RLDS pads an episode's last row, and Dreamer its first, which holds what led to the observation.
        if "rewards" in found:
            columns.per_step(found["rewards"], "rewards", found.steps)
        blank = {
            role: [not found[role][rows].astype(object).any() for rows in (last, first)]
            for role in found.keys() & {"actions", "rewards"}
        }
        if all(map(any, blank.values())) and not last.all():
            late = {role for role, (at_last, _) in blank.items() if not at_last}
            late |= {"rewards"} if "actions" in late else set()
            _close(found, ~last, last & ~first, late | ({"masks"} if "rewards" in late else set()))
        else:
            found.remarks.append("Every row counts as a step, since neither the first nor the last rows are padding.")


def _close(found: Columns, steps: np.ndarray, closing: np.ndarray, late: set[str] | None = None) -> None:
    """`late` are the roles that a step has in its following row."""
    rows, ends = np.flatnonzero(steps), np.append(closing[1:], False)
    for role in found.keys() & {"terminals", "terminated", "timeouts", "cut", "dones"}:
        flags = found.flags(role)
        found[role] = flags | (np.roll(flags, -1) & ends)
    found["marked"] = found.flags("marked") | ends
    observed = dict.fromkeys(("observations", "action_masks"), np.flatnonzero(steps | closing))
    found.keep(rows, **observed, **dict.fromkeys(late or (), rows + 1))
    found.remarks.append(f"Last rows serve only as final observations: {closing.sum():,}.")

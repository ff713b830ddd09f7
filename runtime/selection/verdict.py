"""The reasons for the verdict on the winner, in words."""

from offrl.runtime.ope.result import ASSUMPTION, BETTER, CANNOT_TELL, NOT_BETTER, Estimate, scope_in_words


def reasons_for(estimate: Estimate) -> list[str]:
    """`estimate` is of the test episodes."""
    gain = (
        f"On {estimate.episodes:,} test episodes, the policy is estimated at {estimate.value:.4g} against "
        f"{estimate.behaviour_value:.4g} for current practice: a difference of {estimate.difference:+.4g}, with a "
        f"{estimate.confidence:.0%} interval from {estimate.difference_low:+.4g} to {estimate.difference_high:+.4g}."
    )
    meaning = {
        BETTER: "The whole interval is above zero.",
        NOT_BETTER: "No part of the interval is above zero.",
        CANNOT_TELL: "That does not settle it; more episodes, or more varied actions in them, would.",
    }
    scope = f"Values cover {scope_in_words(estimate.horizon, estimate.discount)}."
    reasons = [] if estimate.cannot_tell else [gain, meaning[estimate.verdict]]
    return list(
        dict.fromkeys([*reasons, *(each for each in estimate.warnings if each != ASSUMPTION), scope, ASSUMPTION])
    )

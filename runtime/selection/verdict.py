"""A verdict on the winner, with its reasons in words."""

from offrl.runtime.ope.question import Question
from offrl.runtime.ope.result import ASSUMPTION, BETTER, CANNOT_TELL, NOT_BETTER, Estimate

# Of the discounted weight of the logged steps. Below it, an estimate speaks only of how episodes begin.
LEAST_COVERED = 0.5


def judge(estimate: Estimate, question: Question) -> tuple[str, list[str]]:
    """`estimate` is of the test episodes, which `question` is about."""
    verdict, discount = estimate.verdict, question.discount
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
    reasons = [] if estimate.cannot_tell else [gain, meaning[verdict]]
    lengths = question.data.episode_lengths
    whole = lengths.sum() if discount == 1 else ((1 - discount**lengths) / (1 - discount)).sum()
    if (covered := (discount**question.episodes.times).sum() / whole) < LEAST_COVERED:
        verdict = CANNOT_TELL
        reasons = [
            f"Episodes are cut at different lengths, so an estimate can cover only {covered:.0%} of the log. If they "
            "ended because the task did, declare the role terminal."
        ]
    return verdict, list(dict.fromkeys([*reasons, *estimate.warnings, ASSUMPTION]))

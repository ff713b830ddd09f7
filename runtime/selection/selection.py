"""What `offrl.select` returns, and its folder."""

import contextlib
import dataclasses
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from offrl.data.errors import OffrlError
from offrl.data.outputs import writable
from offrl.runtime.ope.result import Estimate
from offrl.runtime.policy.policy import Policy, load_policy
from offrl.runtime.selection.next_test import NextTest
from offrl.runtime.selection.rules import Rules
from offrl.runtime.storage import files, holding
from offrl.runtime.storage import workdir as folders

CANDIDATES, POLICY, RULES = "candidates", "policy", "rules"
LABELS = {"data_hash": "the data", "minutes": "budget_minutes", "units": "the groups or times"}


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    verdict: str  # "better", "not_better" or "cannot_tell", against current practice
    reasons: list[str]
    policy: Any  # the winner: a `Policy`, unless it is the user's own code
    estimate: Estimate  # on episodes that it was not learned from
    result: dict[str, Any]  # the content of result.json
    rules: Rules | None  # where trees suit the log
    next_test: NextTest | None

    def __repr__(self) -> str:
        return f"Selection({self.verdict}: {self.result['winner']}. {self.reasons[0]})"

    def save(self, folder: Path) -> None:
        from offrl.runtime.report.page import write_page

        for name, policy in ((POLICY, self.policy), (RULES, self.rules)):
            if isinstance(policy, Policy):
                policy.save(folder / name)
        write_page(folder / folders.REPORT, [folder], self.result)
        files.write_json(folder / folders.RESULT, self.result)  # last: where it exists, all else is whole


def finished(folder: Path, theirs: Collection[str]) -> Selection | None:
    """The folder's selection, if it is whole and none of `theirs` won it."""
    if not ((folder / folders.RESULT).exists() and (folder / POLICY).exists()):
        return None
    result = files.read_versioned(folder / folders.RESULT, "selection", folders.FORMAT)
    if result["winner"] in theirs:
        return None
    policy, estimate, rules = load_policy(folder / POLICY), Estimate.from_json(result["estimate"]), None
    if result.get(RULES) and (folder / RULES).exists():
        rules = Rules(load_policy(folder / RULES), Estimate.from_json(result[RULES]["estimate"]), estimate)
    next_test = NextTest(**result["next_test"]).of(policy) if "next_test" in result else None
    return Selection(result["verdict"], result["reasons"], policy, estimate, result, rules, next_test)


@contextlib.contextmanager
def claimed(folder: Path | None, plan: dict[str, Any]) -> Iterator[None]:
    """Another plan is refused: a second choice on the same episodes would no longer be a test."""
    if folder is None:
        yield
        return
    plan = json.loads(json.dumps(plan))
    writable(folder / folders.SELECTION, "selection", lambda path: files.holds_keys(path, "format", "data_hash"))
    with holding.locked(folder):
        if (folder / folders.SELECTION).exists():
            saved = files.read_versioned(folder / folders.SELECTION, "selection", folders.FORMAT)
            if differing := [LABELS.get(key, key) for key, value in plan.items() if saved.get(key) != value]:
                raise OffrlError(f"{folder} holds a selection that differs in {', '.join(differing)}; choose another.")
        else:
            for name in (folders.CONFIG, folders.RESULT, CANDIDATES, POLICY, RULES, folders.REPORT):
                writable(folder / name, "selection")
            files.write_json(folder / folders.SELECTION, {"format": folders.FORMAT, **plan})
        yield

"""Tasks of one decision, whose outcome is noisy."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class OneStep(gymnasium.Env):
    def draw(self) -> Any:
        raise NotImplementedError

    def outcome(self, case: Any, action: Any) -> float:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._case = self.draw()
        return self._case, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self._case, float(self.outcome(self._case, action)), True, False, {}


def click_chances(visitors: np.ndarray) -> np.ndarray:
    """Of each of five arms. The last four features do not matter."""
    a, b, c, d = visitors.T[:4]
    return np.asarray(1 / (1 + np.exp(1 - np.stack([0 * a + 0.5, a - b, b * c, np.abs(d) - 0.5, -a - 0.5 * c], -1))))


def best_arm(visitors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return click_chances(visitors).argmax(-1)


def usual_arm(visitors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(5, len(visitors), p=[0.5, 0.2, 0.1, 0.1, 0.1])


class Bandit(OneStep):
    """A click pays 1."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (8,)), spaces.Discrete(5)

    def draw(self) -> np.ndarray:
        return self.np_random.standard_normal(8, np.float32)

    def outcome(self, case: np.ndarray, action: int) -> float:
        return float(self.np_random.random() < click_chances(case)[action])


def best_dose(patients: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
    weight, age, clearance, sensitive = patients.T
    return np.asarray(0.8 * weight * (clearance / 90) ** 0.7 * (1 - 0.4 * sensitive) * np.where(age > 70, 0.8, 1))


def dose_by_weight(patients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return 0.7 * patients[:, 0] + rng.normal(0, 15, len(patients))


class Dosing(OneStep):
    """The outcome falls off on both sides of the dose that suits a patient's weight, age, clearance and genotype."""

    observation_space, action_space = spaces.Box(0, 200, (4,)), spaces.Box(0, 150, (1,))

    def draw(self) -> np.ndarray:
        numbers = self.np_random.uniform([45, 20, 30], [120, 90, 130])
        return np.array([*numbers, self.np_random.random() < 0.3], np.float32)

    def outcome(self, case: np.ndarray, action: np.ndarray) -> float:
        return float(10 * np.exp(-0.5 * ((action.item() - best_dose(case)) / 15) ** 2) + self.np_random.normal(0, 2))


def offer_profits(customer: dict[str, Any]) -> np.ndarray:
    """The mean profit of no offer, a mailing and a discount."""
    base = 2.0 + 2.0 * (customer["plan"] == "premium")
    mailing = 3.0 * (customer["channel"] == "web" and customer["age"] < 45) - 1.0
    discount = 4.0 * (customer["idle_days"] > 120) - 2.0 + 1.5 * np.isnan(customer["income"])
    return base + np.array([0, mailing, discount])


def best_offer(customers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.array([offer_profits(customer).argmax() for customer in customers])


def usual_offer(customers: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shares = {"basic": [0.6, 0.25, 0.15], "premium": [0.2, 0.3, 0.5]}
    return np.array([rng.choice(3, p=shares[customer["plan"]]) for customer in customers])


class Offers(OneStep):
    """The observation is a table's row, with numbers, text and gaps."""

    observation_space = spaces.Dict(
        dict.fromkeys(("age", "income", "idle_days"), spaces.Box(0, np.inf, ()))
        | dict.fromkeys(("plan", "channel", "region"), spaces.Text(8))
    )
    action_space = spaces.Discrete(3)

    def draw(self) -> dict[str, Any]:
        rng = self.np_random
        return {
            "age": float(rng.integers(18, 80)),
            "income": float(round(rng.lognormal(10.5, 0.7))) if rng.random() < 0.8 else np.nan,
            "idle_days": float(round(rng.exponential(100))),
            "plan": "premium" if rng.random() < 0.2 else "basic",
            "channel": ("web", "store", "phone")[rng.integers(3)],
            "region": f"R{rng.integers(12)}",
        }

    def outcome(self, case: dict[str, Any], action: int) -> float:
        return float(offer_profits(case)[action] + 3 * self.np_random.standard_t(4))

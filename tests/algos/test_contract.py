"""What every registered algorithm must do."""

import ast
import dataclasses
import functools
import inspect
import re

import jax
import numpy as np
import pytest

import offrl
from offrl.algos import registry
from offrl.algos.settings import settings_of
from offrl.data.sampling import FRESH, LOG, sample
from offrl.runtime.devices import trees
from offrl.runtime.devices.layout import Layout
from offrl.runtime.dynamics import fitting
from offrl.runtime.loop import rounds
from offrl.runtime.policy.programs import PARTS
from offrl.runtime.training.feed import Feed
from offrl.runtime.training.job import make_job
from offrl.runtime.training.learner import Schedule
from offrl.runtime.training.train import plan
from offrl.runtime.training.trainer import Trainer
from tests.helpers import LABELS, ROUND, SMALL, WAITED, Patience, assert_same, failing, patience_log

MODELS = {}
SHAPE = ("Config", "State", "init", "update", "act")
MAIN_SETTINGS = "batch_size|hidden_sizes|discount|critics|(actor_|critic_)?learning_rate|target_rate|target_period"
# Compiling takes most of the time, so the quick suite has only some learners.
IN_EVERY_RUN = {"auto", "bc", "online_dqn", "td3_bc"}
# From a log, online, from an expert, from a learned reward, in a model, and with a memory.
ONE_OF_EACH_KIND = {"iql-continuous", "online_dqn-discrete", "dagger-discrete", "gail-discrete", "mopo-continuous"}
ONE_OF_EACH_KIND |= {"maple-discrete"}
# One member on each device, in every test, so that a learner's round is compiled once.
SEEDS = [0, 1]
# Values that suit so small a task, for the settings that an algorithm has.
QUICK = SMALL | {"target_rate": 0.05, "target_period": 20, "heads": 8, "quantiles": 8, "epsilon_steps": 400}
QUICK |= {"width": 16, "context": 2}
QUICK |= {"model_members": 3, "model_hidden_sizes": (32, 32), "model_steps": 600, "rollouts": 64, "horizon": 2}
QUICK |= {"memory_size": 8, "kept_rounds": 1}  # a buffer of one size for runs of any length, so one program
QUICK |= {"experience_per_update": 1, "round_steps": 8, "discriminator_sizes": (32, 32), "discriminator_updates": 2}


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    kind: str

    @property
    def id(self):
        return f"{self.name}-{self.kind}"

    @property
    def slow(self):
        return self.name not in IN_EVERY_RUN and not self.algorithm.solve

    @functools.cached_property
    def algorithm(self):
        return registry.resolve(self.name, self.kind)

    @functools.cached_property
    def settings(self):
        own = settings_of(config := registry.make_config(self.algorithm))
        off = {
            "memory_size": getattr(config, "memory", 0) == 1,
            "target_rate": getattr(config, "generator", 0) == "ppo",
        }
        own = {name for name in own if not off.get(name)}
        rates = {name: 3e-3 for name in own if name.endswith("learning_rate")}
        return {name: value for name, value in QUICK.items() if name in own} | rates

    @functools.cached_property
    def sampling(self):
        return self.algorithm.sampling(registry.make_config(self.algorithm, values=self.settings))

    @property
    def goal(self):
        return WAITED if self.sampling.goals else None

    @functools.cached_property
    def data(self):
        labels = LABELS if self.algorithm.solve else None
        return patience_log(self.kind == "discrete", not (self.sampling.needs_rewards or self.goal), labels)

    @functools.cached_property
    def learned(self):
        return self.train(1600)

    def policy(self):
        """With nothing in its memory from another test."""
        return self.learned.policies[0].with_mode("greedy")

    def env(self):
        return Patience(self.kind == "discrete")

    def train(self, steps, **options):
        options = {"env": self.env if self.sampling.uses(FRESH) else None, "eval_every": steps} | options
        options = options if self.algorithm.solve else {"seeds": SEEDS} | options
        options |= {"config": self.settings, "round_updates": ROUND, "episodes": 1, "progress": False}
        if self.sampling.collection.expert_share:
            options["expert"] = lambda observation: 1 if self.kind == "discrete" else 90
        return offrl.train(self.name, self.data, steps, **options)


def cases(where=lambda case: True, compiles_again=False):
    """A test that needs a program of its own for each learner is a long one, but for one learner of each kind."""

    def marks(case):
        long = compiles_again and case.id not in ONE_OF_EACH_KIND
        return [pytest.mark.xdist_group(case.id)] + [pytest.mark.long if long else pytest.mark.slow] * case.slow

    return [pytest.param(case, id=case.id, marks=marks(case)) for case in CASES if where(case)]


CASES = [Case(name, kind) for name, kind in registry.TABLE if kind != registry.MIXED]  # those have tests of their own
every_algorithm = pytest.mark.parametrize("case", cases())
every_learner = pytest.mark.parametrize("case", cases(lambda case: not case.algorithm.solve))
every_offline_learner = pytest.mark.parametrize(
    "case",
    cases(
        lambda case: not case.algorithm.solve and [s.name for s in case.sampling.sources] == [LOG], compiles_again=True
    ),
)


@pytest.fixture(autouse=True)
def fit_each_model_once(monkeypatch, fit=fitting.fit):
    def cached(log, key, config, *rest):
        settings = [value for name, value in settings_of(config).items() if name.startswith("model_")]
        if (request := (trees.digest(trees.to_arrays((log.replace(candidates=None), key))), *settings)) not in MODELS:
            MODELS[request] = fit(log, key, config, *rest)
        return MODELS[request]

    monkeypatch.setattr(fitting, "fit", cached)


@every_algorithm
def test_it_learns_to_wait(case):
    for policy in case.learned.policies:
        action = policy.act([0, 0], goal=case.goal)
        assert action in (1, "wait") if case.kind == "discrete" else action > 70


@every_algorithm
def test_actions_stay_in_bounds(case):
    observations = np.array([[1e6, 1e6], [1e6, -1e6], [-1e6, 1e6], [-1e6, -1e6], [3e38, -3e38]])
    for sampled in (False, True):
        actions = case.policy().act(observations, goal=case.goal, sample=sampled)
        if case.kind == "discrete":
            assert set(actions) <= set(case.data.action_space.labels)
        else:
            assert ((actions >= 0) & (actions <= 100)).all()


@pytest.mark.parametrize("case", cases(lambda case: case.kind == "discrete"))
def test_a_mask_holds_in_acting(case):
    policy = case.policy()
    assert policy.decide([0, 0], goal=case.goal, mask=[True, False]) == (policy.action_space.labels[0], 1)


@every_algorithm
def test_a_saved_policy_acts_the_same(case, tmp_path):
    policy, observations = case.policy(), case.data.observations[:5]
    policy.save(tmp_path)
    np.testing.assert_array_equal(
        *(each.act(observations, goal=case.goal) for each in (offrl.load_policy(tmp_path), policy))
    )


@every_learner
def test_all_that_can_be_edited_is_in_the_traced_program(case):
    expert = (lambda observation: 1) if case.sampling.collection.expert_share else None
    options = {"steps": ROUND, "seeds": 1, "seed": 0, "preset": None, "env": case.env, "expert": expert}
    program = Trainer(plan(case.name, case.data, None, config=case.settings, **options), Schedule()).program
    assert not [part for part in PARTS if program.trace(part) is None]


@every_offline_learner
def test_update_is_pure_and_a_block_equals_single_steps(case):
    options = dict.fromkeys(["preset", "sweep", "env", "round_updates"])
    job = make_job(case.name, case.data, steps=ROUND, seeds=1, seed=0, settings=case.settings, **options)
    algorithm, config = case.algorithm, job.blueprint.config
    shared = Feed(job, Layout.of(1), None).at(0)
    draw = jax.jit(lambda key: sample({LOG: shared.log}, job.sampling, config.batch_size, key, config))
    state = jax.jit(lambda key: algorithm.init(key, job.blueprint.spec, config))(rounds.key_for(0, rounds.INIT_STREAM))
    if algorithm.refresh is not None:
        state = rounds.refresh_member(algorithm, shared, 0, state, {}, config, 0)[0]
    for step in range(ROUND):
        inputs = (
            state,
            draw(rounds.key_for(0, rounds.SAMPLE_STREAM, step)),
            rounds.key_for(0, rounds.UPDATE_STREAM, step),
        )
        before = jax.tree.map(np.array, state)
        state, metrics = algorithm.update(*inputs, config)
        assert_same(algorithm.update(*inputs, config), (state, metrics))
        assert_same(inputs[0], before)
    assert_same(case.train(ROUND).states[0], state, 1e-5)


@every_learner
def test_a_member_does_not_depend_on_its_place_or_on_the_others(case):
    population = case.train(ROUND)
    assert_same(population.states[1], case.train(ROUND, seeds=[1, 2]).states[0], 1e-5)
    with pytest.raises(AssertionError):
        assert_same(population.states[0], population.states[1], 1e-5)


@pytest.mark.parametrize("case", cases(lambda case: case.id in ONE_OF_EACH_KIND))
def test_a_member_that_shares_a_device_matches_its_seed_trained_alone(case):
    assert_same(case.train(ROUND, seeds=3).states[1], case.train(ROUND, seeds=[1]).states[0], 1e-5)


@every_learner
def test_resuming_is_exact(case, tmp_path):
    steps, gathered = 5 * ROUND, 0
    if case.sampling.uses(FRESH):
        collection = case.sampling.collection
        gathered = (collection.warmup_rounds + 2) * collection.steps * collection.envs * len(SEEDS)
    with pytest.warns(offrl.OffrlWarning, match="Interrupted at step 16"):
        case.train(steps, workdir=tmp_path, env=failing(case.env, gathered), eval_every=16, checkpoint_every=steps)
    resumed = case.train(steps, workdir=tmp_path, env=case.env, checkpoint_every=steps)
    assert_same(resumed.states, case.train(steps).states)
    assert_same(offrl.load_run(tmp_path).states, resumed.states)


@pytest.mark.parametrize(
    "case",
    cases(lambda case: hasattr(case.algorithm.Config, "critics") and not case.algorithm.reward, compiles_again=True),
)
def test_finetuning_keeps_what_was_learned(case):
    tuned = offrl.finetune(case.learned, steps=ROUND, env=case.env, round_updates=ROUND, episodes=1, progress=False)
    assert [len(replay) for replay in tuned.replays] == [ROUND] * len(SEEDS)
    assert all(
        (state.value if case.name == "hiql" else state.critics).moments.count == 1600 + ROUND for state in tuned.states
    )
    assert min(tuned.returns) > 0.3


@every_algorithm
def test_it_names_its_paper_and_its_presets_hold(case):
    assert case.algorithm.paper.endswith(").")
    for preset, values in case.algorithm.presets.items():
        assert settings_of(registry.make_config(case.algorithm, preset)).items() >= values.items()


@every_learner
def test_its_file_has_the_common_shape(case):
    source, config = inspect.getsource(case.algorithm.module), case.algorithm.Config
    defined = [
        getattr(name, "id", None) or node.name
        for node in ast.parse(source).body
        if isinstance(node, ast.Assign | ast.ClassDef | ast.FunctionDef)
        for name in (ast.walk(node.targets[0]) if isinstance(node, ast.Assign) else [node])
        if isinstance(name, ast.Name | ast.ClassDef | ast.FunctionDef)
    ]
    places = list(map(defined.index, SHAPE))
    assert places == sorted(places)
    fields = dataclasses.fields(config)
    main = {field.name for field in fields if re.fullmatch(MAIN_SETTINGS, field.name)}
    assert main <= inspect.get_annotations(config).keys()
    assert [field.name for field in fields if not re.fullmatch(r"[A-Z'].*\.", field.metadata["doc"])] == []

import math
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx  # noqa: PT013

import offrl
from offrl import nets
from offrl.algos import acting
from offrl.algos.generative import diffusion_ql, fql
from offrl.algos.interface import Inputs
from offrl.nets import generative
from tests.algos.fakes import BATCH, KEY, Scripted, critics, fixed, td_error
from tests.helpers import train

FEATURES = jnp.zeros((4000, 1))
Q_OFF = {"diffusion_ql": {"q_weight": 0.0, "candidates": 1}, "idql": {"candidates": 1}, "fql": {"q_weight": 0.0}}


def field(function):
    function.module = SimpleNamespace(size=1)
    return function


def test_the_diffusion_schedule_is_the_papers_at_squared_times():
    betas = 1 - np.exp(-0.1 / 25 - 4.95 * (2 * np.arange(1, 26) - 1) / 625)
    kept = generative.Diffusion(None, None, 5).schedule()[1][1:]
    np.testing.assert_allclose(kept, np.cumprod(1 - betas)[[0, 3, 8, 15, 24]], rtol=1e-5)


def test_the_exact_denoiser_of_one_action_has_no_loss_and_returns_it():
    @field
    def exact(features, points, times):
        kept = jnp.exp(-0.1 * times - 4.95 * times**2)[..., None]
        return (points - jnp.sqrt(kept) * 0.3) / jnp.sqrt(1 - kept)

    diffusion, actions = generative.Diffusion(exact, FEATURES, 5), FEATURES + 0.3
    assert diffusion.loss(actions, KEY).max() < 1e-9
    np.testing.assert_allclose(diffusion.sample(seed=KEY), actions, atol=1e-5)
    blind = generative.Diffusion(field(lambda features, points, times: 0 * points + 2), FEATURES, 5)
    assert blind.loss(actions, KEY).mean() == approx(1 + 2**2, 0.03)


def test_the_exact_flow_to_one_action_has_no_loss_and_returns_it():
    exact = field(lambda features, points, times: (0.3 - points) / (1 - times[..., None]))
    flow, actions = generative.Flow(exact, FEATURES, 4), FEATURES + 0.3
    assert jnp.median(flow.loss(actions, KEY)) < 1e-9
    np.testing.assert_allclose(flow.sample(seed=KEY), actions, atol=1e-5)
    still = generative.Flow(field(lambda features, points, times: 0 * points), FEATURES, 4)
    assert still.loss(actions, KEY).mean() == approx(1 + 0.3**2, 0.07)


def test_the_vae_loss_is_its_error_and_its_weighted_kl():
    decoder = field(lambda features, latents: 0 * latents[..., :1] + math.atanh(0.5))
    vae = generative.Latent(decoder, FEATURES[:1], lambda *_: jnp.array([[1.0, 3, 0, math.log(2)]]), 0.1)
    kl = (1 / 2 + (9 + 4 - 1) / 2 - math.log(2)) / 2
    assert vae.loss(jnp.array([[-0.5]]), KEY) == approx(1 + 0.1 * kl)


def test_the_mode_is_not_the_middle_of_two_modes():
    two_modes = generative.OneStep(field(lambda features, noise: features + 0.8 * jnp.tanh(8 * noise)), FEATURES[:3])
    np.testing.assert_allclose(np.abs(two_modes.mode()), 0.8, atol=0.01)


def test_diffusion_ql_losses(monkeypatch):
    class Cloning(Scripted):
        def loss(self, actions, key):
            return jnp.array([1.0, 3])

    monkeypatch.setattr(nets, "member", lambda both, index: lambda *inputs: both(*inputs)[0] - 2)
    state = SimpleNamespace(critics=fixed(critics), target_critics=critics, target_actor=Scripted)
    config = diffusion_ql.Config(q_weight=4.0, discount=0.5)
    assert diffusion_ql.actor_loss(Cloning, state, BATCH, KEY, config)[0] == approx(2 + 4 * 0.125 / 0.625)
    assert diffusion_ql.critic_loss(critics, state, BATCH, KEY, config)[0] == approx(td_error(3.75))


def test_fql_losses():
    def actor(observations):
        return SimpleNamespace(unclipped=lambda noise: noise + 30 * (observations - 1.5))

    state = SimpleNamespace(actor=fixed(Scripted), critics=fixed(critics), target_critics=critics)
    state.behaviour = fixed(lambda observations: SimpleNamespace(generate=lambda noise: noise))
    config, batch = fql.Config(q_weight=4.0, discount=0.5), BATCH._replace(observations=jnp.array([[0.0], [2]]))
    # The same noise cancels. The clipped actions, -1 and 1, are worth -1 and 4.
    assert fql.actor_loss(actor, state, batch, KEY, config)[0] == approx((45**2 + 15**2) / 2 - 4 * 1.5 / 2.5)
    plain = fql.actor_loss(actor, state, batch, KEY, config.replace(relative_q=False))[0]
    assert plain == approx((45**2 + 15**2) / 2 - 4 * 1.5)
    assert fql.critic_loss(critics, state, BATCH, KEY, config)[0] == approx(td_error(5.25))
    assert fql.critic_loss(critics, state, BATCH, KEY, config.replace(backup="min"))[0] == approx(td_error(3.75))


def test_each_row_takes_its_own_best_candidate():
    def actor(observations):
        return SimpleNamespace(fixed_draws=lambda count: jnp.array([[[0.1], [0.9]], [[0.7], [0.2]], [[0.3], [0.3]]]))

    actions, _ = acting.best_candidate((actor, critics), (), Inputs(BATCH.observations), KEY, fql.Config(candidates=3))
    assert actions[:, 0].tolist() == approx([0.7, 0.9])


@pytest.mark.long
@pytest.mark.parametrize("algo", Q_OFF)
def test_both_modes_are_kept_until_q_prefers_one(algo):
    actions = np.tile([[-0.8], [0.8]], (100, 1))
    data = offrl.Dataset.from_arrays(np.zeros(200), actions, actions[:, 0] > 0, np.ones(200), action_bounds=(-1, 1))
    sizes = {"hidden_sizes": (64, 64), "batch_size": 128, "actor_decay": True}

    def draws(settings):
        policy = train(algo, data, 4000, sizes | settings, round_updates=100).policies[0]
        policy.reset(0)
        return policy.act(np.zeros(2000), sample=True), policy.act(0.0)

    cloned, greedy = draws(Q_OFF[algo])
    assert 0.4 < (cloned > 0.3).mean() < 0.6
    assert 0.4 < (cloned < -0.3).mean() < 0.6
    assert (np.abs(cloned) <= 0.3).mean() < 0.05
    assert abs(greedy) > 0.6
    improved, greedy = draws({})
    assert (improved > 0.3).mean() > 0.9
    # FQL's squared distance from its flow holds half of its draws at the near edge of the good actions.
    assert greedy > (0.3 if algo == "fql" else 0.6)

"""The distributions and the modules that prepare their parameters, against plain mathematics."""

import math

import pytest
import torch
from torch import distributions as d
from torch.testing import assert_close

from tensordict import TensorDict
from tensordict.nn import (
    AddStateIndependentNormalScale,
    CompositeDistribution,
    NormalParamExtractor,
    OneHotCategorical,
    TruncatedNormal,
    add_custom_mapping,
    inv_softplus,
    mappings,
    rand_one_hot,
    set_composite_lp_aggregate,
)
from tensordict.nn.distributions import Delta
from tensordict.nn.distributions.truncated_normal import TruncatedStandardNormal


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("a", "b"), [(0.0, 3.0), (-4.0, 0.5), (2.0, math.inf), (-math.inf, -9.0), (41.0, 43.0)]
)
def test_truncated_normal_agrees_with_numerical_integration(a, b):
    dist = TruncatedNormal(torch.tensor(1.0, dtype=torch.float64), 2.0, a, b)
    x = torch.linspace(max(a, -30), min(b, 50), 200_001, dtype=torch.float64)
    log_density = -((x - 1) ** 2) / 8
    log_density -= torch.trapezoid(log_density.exp(), x).log()
    density = log_density.exp()
    mean = torch.trapezoid(density * x, x)
    close = {"atol": 1e-5, "rtol": 1e-4}
    assert_close(dist.log_prob(x), log_density, **close)
    assert_close(dist.deterministic_sample, mean, **close)
    assert_close(dist.mode, x[density.argmax()], atol=1e-3, rtol=0)
    assert_close(dist.variance, torch.trapezoid(density * (x - mean) ** 2, x), **close)
    assert_close(dist.entropy(), -torch.trapezoid(density * log_density, x), **close)
    assert_close(dist.cdf(x[1:]), torch.cumulative_trapezoid(density, x), **close)
    levels = torch.linspace(0.01, 0.99, 9, dtype=torch.float64)
    assert_close(dist.cdf(dist.icdf(levels)), levels, **close)


@pytest.mark.parametrize(("a", "b"), [(-1.0, 2.0), (0.0, math.inf), (20.0, 21.0), (-21.0, -20.0)])
def test_truncated_samples_stay_inside_and_have_finite_gradients(a, b):
    loc, scale = torch.zeros((), requires_grad=True), torch.ones((), requires_grad=True)
    samples = TruncatedNormal(loc, scale, a, b).rsample((4000,))
    exact = TruncatedNormal(loc.double(), scale.double(), a, b)
    assert a <= samples.min() and samples.max() <= b
    assert abs(samples.mean() - exact.mean) < exact.stddev / 10
    assert torch.stack(torch.autograd.grad(samples.mean(), (loc, scale))).isfinite().all()


@pytest.mark.parametrize(
    ("scale", "a", "b", "mean", "variance"),
    [
        (1e4, -1.0, 2.0, 0.5, 0.75),
        (1e3, 3.0, 4.0, 3.5, 1 / 12),
        (1.0, 20.0, 21.0, 20.04975, 0.002463),
        (0.01, 1.0, math.inf, 1.0001, 1e-8),
        (2.0, -math.inf, math.inf, 0.0, 4.0),
    ],
)
def test_truncated_moments_hold_in_float32_where_their_terms_cancel(scale, a, b, mean, variance):
    loc = torch.zeros((), requires_grad=True)
    dist = TruncatedNormal(loc, scale, a, b)
    assert [dist.mean.item(), dist.variance.item()] == pytest.approx([mean, variance], rel=1e-3)
    assert torch.autograd.grad(dist.mean + dist.variance, loc)[0].isfinite()


def test_truncated_normal_refuses_what_lies_outside():
    with pytest.raises(ValueError, match="truncation range"):
        TruncatedNormal(0.0, 1.0, 1.0, 1.0)
    with pytest.raises(ValueError, match="support"):
        TruncatedNormal(0.0, 1.0, 0.0, 1.0, validate_args=True).log_prob(torch.tensor(2.0))


def test_delta_has_all_its_mass_on_one_value():
    value = torch.arange(6.0).view(2, 3)
    dist = Delta(value)
    assert (dist.batch_shape, dist.event_shape, dist.sample((4,)).shape) == ((2,), (3,), (4, 2, 3))
    assert dist.mean is dist.mode is value
    assert dist.log_prob(value.clamp_max(4)).tolist() == [math.inf, -math.inf]
    assert Delta(value, batch_shape=(2, 3)).log_prob(value).shape == (2, 3)
    dist.update(-value)
    assert_close(dist.rsample(), -value)


PROBS = torch.tensor([0.1, 0.6, 0.3])


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: OneHotCategorical(probs=PROBS).sample((n,)),
        lambda n: OneHotCategorical(PROBS.log()[:, None]).rsample((n,)),
        lambda n: rand_one_hot(PROBS.log().expand(n, 3)),
        lambda n: rand_one_hot(PROBS.expand(n, 3), do_softmax=False),
    ],
)
def test_one_hot_draws_have_the_right_frequencies(draw):
    rows = draw(5000)
    assert set(rows.unique().tolist()) == {0, 1}
    assert (rows.sum(-1) == 1).all()
    assert_close(rows.float().mean(0), PROBS, atol=0.03, rtol=0)


def test_one_hot_categorical_scores_rows_and_passes_gradients():
    logits = PROBS.log().requires_grad_()
    dist = OneHotCategorical(logits)
    assert dist.mode.tolist() == [0, 1, 0]
    assert_close(dist.log_prob(torch.eye(3)).exp(), PROBS)
    assert torch.autograd.grad(dist.rsample()[0], logits)[0][0] > 0


@pytest.mark.parametrize(
    ("name", "at_zero"),
    [
        ("exp", 1),
        ("softplus", math.log(2)),
        ("expln", 1),
        ("none", 0),
        ("relu", 0),
        ("biased_softplus", 1),
        ("biased_softplus_2.5_0.1", 2.5),
    ],
)
def test_each_mapping_has_its_value_at_zero_and_finite_gradients(name, at_zero):
    x = torch.tensor([0.0, -5.0, 50.0], requires_grad=True)
    y = mappings(name)(x)
    assert y[0].item() == pytest.approx(at_zero)
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


def test_unknown_mappings_are_refused_until_added():
    with pytest.raises(NotImplementedError, match="'cubed'"):
        mappings("cubed")
    with pytest.raises(ValueError, match="BIAS"):
        mappings("biased_softplus_1_2_3")
    add_custom_mapping("squared", torch.square)
    loc, scale, other = NormalParamExtractor("squared", 0.5)(torch.tensor([1.0, 2, 0, -3]), "kept")
    assert (loc.tolist(), scale.tolist(), other) == ([1, 2], [0.5, 9], "kept")


def test_inv_softplus_inverts_softplus_without_overflow():
    values = torch.tensor([0.01, 1.0, 1000.0])
    assert_close(torch.nn.functional.softplus(inv_softplus(values)), values)
    assert_close(torch.tensor([inv_softplus(v) for v in values.tolist()]), inv_softplus(values))


@pytest.mark.parametrize("make_param", [True, False])
def test_an_independent_scale_is_a_weight_of_its_own(make_param):
    module = AddStateIndependentNormalScale(3, make_param=make_param, init_value=1)
    assert_close(module(torch.zeros(2, 3))[1], torch.full((2, 3), math.e))
    assert (len(list(module.parameters())), list(module.state_dict())) == (
        make_param,
        ["state_independent_scale"],
    )
    with pytest.raises(RuntimeError, match=r"end in \[3\]"):
        module(torch.zeros(3, 2))


@pytest.fixture
def joint():
    params = TensorDict(
        u={"loc": torch.zeros(2, 3)}, n={"v": {"rate": torch.ones(2)}}, batch_size=[2]
    )
    return CompositeDistribution(
        params,
        {"u": d.Normal, ("n", "v"): d.Exponential},
        name_map={("u",): "w"},
        extra_kwargs={"u": {"scale": 2.0}},
    )


def test_a_composite_is_a_mapping_of_its_components(joint):
    assert (list(joint), len(joint), joint["w"].scale[0, 0]) == (["w", ("n", "v")], 2, 2)
    assert "'w': Normal(" in repr(joint)
    assert (joint.mean["n", "v"].tolist(), joint.mode["n", "v"].tolist()) == ([1, 1], [0, 0])
    assert joint.sample((5,)).batch_size == joint.rsample((5,)).batch_size == (5, 2)
    with pytest.raises(KeyError, match="'gone'"):
        CompositeDistribution(TensorDict(), {"gone": d.Normal})


def test_composite_scores_come_apart_or_summed(joint):
    sample, scores = joint.rsample_and_log_prob((5,))
    assert_close(scores.to_dict(), joint.log_prob(sample).to_dict())
    total = d.Normal(0.0, 2.0).log_prob(sample["w"]).sum(-1) - sample["n", "v"]
    assert_close(joint.log_prob_composite(sample, include_sum=True)["sample_log_prob"], total)
    with set_composite_lp_aggregate(True):
        assert_close(joint.log_prob(sample), total)
        assert joint.log_prob_composite(sample) is sample
        sample, total = joint.sample_and_log_prob()
        assert_close(joint.log_prob(sample), total)


def test_composite_entropy_is_exact_or_estimated(joint):
    total = torch.full((2,), 3 * d.Normal(0.0, 2.0).entropy() + 1)
    assert_close(joint.entropy(include_sum=True)["entropy"], total)
    with set_composite_lp_aggregate(True):
        assert_close(joint.entropy(), total)
    doubled = d.TransformedDistribution(d.Normal(0.0, 1.0), [d.AffineTransform(0.0, 2.0)])
    estimate = CompositeDistribution.from_distributions(TensorDict(), {"x": doubled}).entropy(4000)
    assert_close(estimate["x_entropy"], d.Normal(0.0, 2.0).entropy(), atol=0.05, rtol=0)


def test_composite_quantiles_invert_the_cdf(joint):
    sample = joint.sample()
    assert_close(joint.icdf(sample.copy())["w_icdf"], sample["w"], atol=1e-4, rtol=0)
    levels = joint.cdf(sample.copy()).exclude("w", ("n", "v"))
    assert_close(joint.icdf(levels)["n", "v_icdf"], sample["n", "v"], atol=1e-4, rtol=0)


def test_the_truncated_standard_normal():
    cut = TruncatedStandardNormal(torch.tensor(-1.0), torch.tensor(2.0))
    found = torch.stack([cut.mean, cut.variance, cut.auc, cut.log_prob(torch.tensor(0.3))])
    assert found.tolist() == pytest.approx([0.2296, 0.5198, 0.8186, -0.7638], abs=1e-4)

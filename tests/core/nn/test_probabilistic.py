"""Modules that sample, alone and in sequences."""

import pytest
import torch
from torch import distributions as d
from torch.testing import assert_close

from tensordict import NonTensorData, TensorDict, TensorDictParams
from tensordict.nn import (
    CompositeDistribution,
    TensorDictModule,
    TensorDictSequential,
    set_composite_lp_aggregate,
    set_interaction_type,
)
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential as Policy

LOC = torch.tensor([1.0, 2.0])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def normal(loc="loc", out="x", **options):
    return Sampler(
        {"loc": loc},
        out,
        distribution_class=d.Normal,
        distribution_kwargs={"scale": 2.0},
        **options,
    )


def data(**entries):
    return TensorDict(loc=LOC, batch_size=[2], **entries)


def score(loc, value):
    return d.Normal(loc, 2.0).log_prob(value)


def from_loc(build, **options):
    return Sampler("loc", "x", distribution_class=lambda loc: build(loc), **options)


class OwnGamma(d.Gamma):
    pass


@pytest.mark.parametrize(
    ("kind", "build", "wanted"),
    [
        ("deterministic", lambda loc: d.Gamma(loc + 2, 1.0), LOC + 2),
        ("deterministic", lambda loc: OwnGamma(loc + 2, 1.0), LOC + 1),
        ("deterministic", lambda loc: d.Independent(d.Bernoulli(logits=loc), 1), torch.ones(2)),
        ("mode", lambda loc: d.Gamma(loc + 2, 1.0), LOC + 1),
        ("mean", lambda loc: d.Bernoulli(logits=loc), LOC.sigmoid()),
        (
            "mean",
            lambda loc: d.TransformedDistribution(d.Normal(loc, 0.1), [d.ExpTransform()]),
            LOC.exp(),
        ),
    ],
)
def test_each_interaction_type_takes_its_statistic(kind, build, wanted):
    assert_close(
        from_loc(build, default_interaction_type=kind)(data())["x"], wanted, rtol=0.02, atol=0
    )
    with set_interaction_type(kind):
        assert_close(
            from_loc(build, default_interaction_type="random")(LOC), wanted, rtol=0.02, atol=0
        )


def test_a_statistic_that_does_not_exist_is_named():
    with pytest.raises(NotImplementedError, match="Normal.median"):
        normal(default_interaction_type="median")(data())


def test_a_random_value_has_a_gradient_and_a_matching_score():
    loc = LOC.clone().requires_grad_()
    module = normal(out=("n", "x"), default_interaction_type="random", return_log_prob=True)
    td = module(TensorDict(loc=loc))
    assert module.out_keys == [("n", "x"), ("n", "x_log_prob")]
    assert not torch.equal(td["n", "x"], LOC)
    assert_close(td["n", "x_log_prob"], score(LOC, td["n", "x"]))
    assert_close(module.log_prob(td), td["n", "x_log_prob"])
    assert_close(torch.autograd.grad(td["n", "x"].sum(), loc)[0], torch.ones(2))


def test_a_distribution_may_score_its_own_draw():
    class Exact(d.Normal):
        def rsample_and_log_prob(self, shape):
            return self.rsample(shape), torch.full((2,), 7.0)

    module = from_loc(
        lambda loc: Exact(loc, 1), default_interaction_type="random", return_log_prob=True
    )
    assert module(data())["x_log_prob"].tolist() == [7, 7]


@pytest.mark.parametrize(("kind", "distinct"), [("random", 6), ("mode", 2)])
def test_several_samples_add_leading_dimensions(kind, distinct):
    td = normal(num_samples=3, default_interaction_type=kind, return_log_prob=True)(data())
    assert (td.batch_size, len(td["x"].unique())) == ((3, 2), distinct)
    assert_close(td["x_log_prob"], score(LOC, td["x"]))


def test_a_tuple_of_values_fills_several_keys():
    class Pair(d.Normal):
        deterministic_sample = property(lambda self: (self.loc, -self.loc))

        def log_prob(self, first, second):
            return first - second

    def module(keys, **options):
        return Sampler("loc", keys, distribution_class=lambda loc: Pair(loc, 1), **options)

    assert_close(module(["p", "q"], num_samples=1)(data())["q"], -LOC[None])
    with set_composite_lp_aggregate(True):
        assert_close(module(["p", "q"], return_log_prob=True)(data())["sample_log_prob"], 2 * LOC)
    with pytest.raises(RuntimeError, match="one log-probability"):
        module(["p", "q"], return_log_prob=True)(data())
    with pytest.raises(ValueError, match="2 value"):
        module(["p"])(data())


def test_the_default_distribution_copies_its_parameter():
    assert_close(Sampler({"param": "loc"})(data())["_"], LOC)


def test_constant_arguments_move_with_the_module():
    constants = TensorDictParams(TensorDict(scale=torch.ones(())))
    module = Sampler("loc", "x", distribution_class=d.Normal, distribution_kwargs=constants)
    assert module.double().build_dist_from_params(data().double()).scale.dtype == torch.float64


@pytest.mark.parametrize("generator", [lambda: 3, lambda: torch.Generator().manual_seed(3)])
def test_a_generator_replaces_the_global_one(generator):
    module, before = (
        normal(default_interaction_type="random", generator=generator()),
        torch.get_rng_state(),
    )
    noise = torch.Generator().manual_seed(3)
    for _ in range(2):
        assert_close(module(LOC), LOC + 2 * torch.randn(2, generator=noise))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "wrap", [torch.tensor, NonTensorData, lambda n: NonTensorData(torch.Generator().manual_seed(n))]
)
def test_a_seed_in_an_entry_moves_on_at_each_call(wrap):
    module = normal(default_interaction_type="random", generator=("rng", "seed"))
    first, second = (TensorDict(loc=LOC, rng={"seed": wrap(3)}) for _ in range(2))
    draws = [[module(td)["x"].tolist() for _ in range(2)] for td in (first, second)]
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]
    with pytest.raises(ValueError, match="scalar seed"):
        module(data(rng={"seed": [1, 2]}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"log_prob_key": ("x", "lp"), "return_log_prob": True}, ValueError, "overwrite"),
        ({"log_prob_keys": ["p", "q"]}, RuntimeError, "one key for each"),
        ({"cache_dist": True}, ValueError, "cache_dist"),
        ({"generator": 0.5}, TypeError, "generator"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        normal(**options)


def test_missing_entries_are_named():
    with pytest.raises(KeyError, match=r"\['gone'\].*Normal"):
        normal("gone")(data())
    with pytest.raises(KeyError, match=r"\['x'\]"):
        normal().log_prob(data())
    with pytest.raises(TypeError, match="'x'"):
        Sampler("x", "y", distribution_class=d.Normal)(data(x=LOC))


def test_the_keys_are_fixed_by_the_mode_at_construction():
    module = normal()
    assert (module.log_prob_key, normal(log_prob_key="lp").log_prob_keys) == ("x_log_prob", ["lp"])
    with set_composite_lp_aggregate(True):
        assert normal().log_prob_key == "sample_log_prob"
        with pytest.raises(RuntimeError, match="composite_lp_aggregate"):
            module.log_prob_key
        with pytest.raises(RuntimeError, match="log_prob_key"):
            normal(log_prob_keys=["lp"])
    with pytest.raises(RuntimeError, match="select_out_keys"):
        module.select_out_keys("x")
    with pytest.raises(AttributeError, match="fixed"):
        module.out_keys = ["y"]


def composite(**options):
    kwargs = {
        "distribution_map": {"u": d.Normal, "k": d.Categorical},
        "name_map": {"k": ("n", "k")},
    }
    return Sampler(
        "params",
        distribution_class=CompositeDistribution,
        distribution_kwargs=kwargs,
        return_log_prob=True,
        **options,
    )


def parameters():
    u = {"loc": torch.zeros(2, 3), "scale": torch.full((2, 3), 2.0)}
    return TensorDict(params={"u": u, "k": {"logits": torch.zeros(2, 4)}}, batch_size=[2])


@pytest.mark.parametrize("kind", ["random", "deterministic"])
def test_a_composite_writes_a_score_for_each_component(kind):
    module = composite(default_interaction_type=kind, log_prob_keys=["pu", "pk"])
    td = module(parameters())
    assert (
        set(td.exclude("params").keys(True, True))
        == set(module.out_keys)
        == {"u", ("n", "k"), "pu", "pk"}
    )
    assert_close(td["pu"], score(0.0, td["u"]))
    assert_close(module.log_prob(td)["pk"], torch.full((2,), 0.25).log())
    with pytest.raises(RuntimeError, match="no single"):
        module.log_prob_key


@set_composite_lp_aggregate(True)
def test_an_aggregating_composite_writes_the_sum_too():
    module = composite(default_interaction_type="random")
    td = module(parameters())
    assert_close(td["sample_log_prob"], td["u_log_prob"].sum(-1) + td["n", "k_log_prob"])
    assert_close(module.log_prob(td), td["sample_log_prob"])


def shift(source, target):
    return TensorDictModule(lambda value, by=1: value + by, source, target)


def two_stages(**options):
    return Policy(normal(), shift("x", "loc2"), normal("loc2", "y", log_prob_key="py"), **options)


def test_a_policy_gives_the_distribution_of_its_last_module():
    policy = Policy(shift("loc", "mu"), normal("mu", return_log_prob=True))
    td, out = data(), TensorDict()
    assert_close(policy.get_dist(td, out, by=5).loc, LOC + 5)
    assert ("mu" in td, list(out.keys())) == (False, ["mu"])
    assert_close(policy(td, by=2)["x"], LOC + 2)
    assert_close(policy.build_dist_from_params(td).loc, LOC + 2)
    assert_close(policy.log_prob(td), score(LOC + 1, LOC + 2))
    assert_close(Policy(policy).log_prob(td), score(LOC + 1, LOC + 2))
    assert (policy.log_prob_key, policy.dist_params_keys, policy.num_samples) == (
        "x_log_prob",
        ["mu"],
        (),
    )


def test_a_value_from_an_earlier_module_is_scored_not_replaced():
    td = Policy(shift("loc", "x"), normal(return_log_prob=True))(data())
    assert_close((td["x"], td["x_log_prob"]), (LOC + 1, score(LOC, LOC + 1)))


@pytest.mark.parametrize("make", [two_stages, lambda: Policy(two_stages()[:2], two_stages()[2])])
def test_later_stages_are_scored_given_the_stored_earlier_ones(make):
    policy, td = make(), data(x=5 * LOC, y=-LOC)
    assert list(policy.get_dist(td)) == ["x", "y"]
    assert_close(policy.get_dist(td)["y"].loc, LOC + 1)
    wanted = {"x_log_prob": score(LOC, 5 * LOC), "py": score(5 * LOC + 1, -LOC)}
    assert_close(policy.log_prob(td).to_dict(), wanted)
    assert set(td.keys()) == {"loc", "x", "y"}
    assert (policy.dist_sample_keys, policy.log_prob_keys) == (["y", "x"], ["py", "x_log_prob"])
    assert not hasattr(policy, "log_prob_key")


def test_a_composite_module_joins_the_joint_distribution():
    policy = Policy(composite(), normal("u"))
    assert list(policy.get_dist(parameters())) == ["u", ("n", "k"), "x"]
    assert policy._dist_sample(policy.get_dist(parameters())).batch_size == (2,)


def test_earlier_stages_follow_the_last_one_unless_joined():
    def first_value(**options):
        return Policy(normal(), normal("x", "y", default_interaction_type="random"), **options)(
            data()
        )["x"]

    assert torch.equal(first_value(), LOC)
    assert not torch.equal(first_value(return_composite=False), LOC)


def test_a_policy_takes_the_options_of_a_sequence():
    assert list(two_stages(selected_out_keys=["y"], inplace=False)(data()).keys()) == ["y"]
    assert "y" in two_stages(partial_tolerant=True)(TensorDict(x=LOC))
    assert type(two_stages()[1:2]) is TensorDictSequential
    assert two_stages()[1:].return_composite
    assert two_stages().det_part.out_keys == ["x", "loc2"]


def test_a_policy_without_a_final_sampler_is_checked():
    with pytest.raises(ValueError, match="at least one"):
        Policy()
    with pytest.raises(RuntimeError, match="No distribution"):
        Policy(shift("loc", "x")).get_dist(data())
    policy = two_stages(return_composite=False)
    with pytest.raises(TypeError, match="last module"):
        del policy[-1]
    policy[-1] = normal("loc2", "z")
    assert policy.out_keys == ["x", "loc2", "z"]

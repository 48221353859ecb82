"""``torch.compile(fullgraph=True)``: the same results and gradients as without it."""

from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support.containers import assert_holds, contents, grid
from tensordict import (
    LazyStackedTensorDict,
    NonTensorStack,
    TensorClass,
    TensorDict,
    TensorDictParams,
    TypedTensorDict,
    UnbatchedTensor,
    from_module,
    from_modules,
    lazy_stack,
)


class Typed(TypedTensorDict):
    x: Tensor
    n: TensorDict


class Record(TensorClass):
    x: Tensor
    n: TensorDict


def dense(x, y):
    return TensorDict({"x": x, "n": {"y": y}}, x.shape[:1])


def of_class(cls):
    return lambda x, y: cls(x=x, n=TensorDict({"y": y}, x.shape[:1]), batch_size=x.shape[:1])


BUILDERS = {
    "dense": dense,
    "lazy": lambda x, y: lazy_stack([TensorDict({"x": a, "n": {"y": b}}) for a, b in zip(x, y)]),
    "typed": of_class(Typed),
    "tensorclass": of_class(Record),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(fn, **options):
    return torch.compile(fn, fullgraph=True, **{"backend": "aot_eager"} | options)


def reads(td):
    total = sum(leaf.sum() for leaf in td.values(True, True))
    found = ("n", "y") in td.keys(True) and td.get("absent", None) is None
    return [td.get("x") * total * found * len(td), td.to_dict()["n"]["y"], td.select("x")]


def writes(td):
    td.set("x", td.get("x") * 2)
    td.set(("n", "z"), td.get("x") + 1)
    td.update({"n": {"y": td.get(("n", "y")).sin(), "w": td.get("x")}})
    td.rename_key_(("n", "z"), ("n", "k", "z"))
    td.del_(("n", "w"))
    return [td, td.get("n").rename_keys({"y": "v"}).flatten_keys(), td.exclude(("n", "y"))]


def writes_in_place(td):
    out = td.clone()
    out.update_(td * 2)
    out.set_("x", td.get("x").cos())
    out[0] = td[1]
    out.add_(td)
    return [out]


def indexes(td):
    return [td[0], td[1:], td[None], td[[2, 0]], td[..., -1], *td.split(2), *td.unbind(0)]


def uses_blocks(td):
    out = td.clone()
    with out.unsqueeze(0) as wide:
        wide.set(("n", "z"), wide.get("x") * 2)
    with out.lock_():
        out.mul_(2)
    return [out]


def reshapes(td):
    grown = td.unsqueeze(1).expand(3, 2)
    return [grown.permute(1, 0), grown.reshape(6), torch.stack([td, td], 1), torch.cat([td, td])]


def computes(td):
    mixed = (td + td * 2 - 1).exp().clamp_max(50.0) / 3
    return [mixed, td.apply(torch.mul, td), td.sum(0), td.to(torch.float64), td.mean(reduce=True)]


def outputs_and_gradients(fn, build, start):
    leaves = [(grid(3, 2) / 9 + start).requires_grad_(), (grid(3) / 9 - start).requires_grad_()]
    td = build(*[leaf * 1 for leaf in leaves])
    results = [*fn(td), td]
    tensors = [t for r in results for t in ([r] if isinstance(r, Tensor) else contents(r).values())]
    return results, torch.autograd.grad(sum(t.square().sum() for t in tensors), leaves)


def assert_same_as_eager(fn, build, start, fast):
    got, got_gradients = outputs_and_gradients(fast, build, start)
    want, gradients = outputs_and_gradients(fn, build, start)
    for mine, theirs in zip(got, want, strict=True):
        assert type(mine) is type(theirs) or isinstance(theirs, LazyStackedTensorDict)
        (assert_close if isinstance(theirs, Tensor) else assert_holds)(mine, theirs)
    assert_close(got_gradients, gradients)


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
@pytest.mark.parametrize(
    "fn", [reads, writes, writes_in_place, indexes, uses_blocks, reshapes, computes]
)
def test_operations_compile_once_and_equal_eager(fn, build):
    fast = compiled(fn, backend="eager")
    assert_same_as_eager(fn, build, 0.0, fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(fn, build, 0.5, fast)


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_container_can_be_built_and_returned(build):
    def fn(td):
        return [build(td["x"] * 2, td["n", "y"].sin())]

    assert_same_as_eager(fn, dense, 0.0, compiled(fn))


def test_a_nested_key_leads_through_a_lazy_stack():
    def fn(td):
        return td["stack", "n", "y"] + td.get(("stack", "x")).sum(-1) * (("stack", "x") in td)

    td = TensorDict(stack=BUILDERS["lazy"](grid(3, 2), grid(3)), batch_size=[3])
    assert_close(compiled(fn, backend="eager")(td), fn(td))


def test_rows_are_written_at_a_tensor_of_positions():
    def fn(buffer, rows, new):
        buffer[rows] = new

    buffer, new = dense(grid(4, 2), grid(4)), dense(-grid(2, 2), -grid(2))
    compiled(fn)(buffer, torch.tensor([3, 1]), new)
    assert_holds(buffer[[3, 1]], new)


def test_operators_between_a_container_and_a_tensor():
    def fn(td, t):
        found = [td + t, t + td, td - t, t - td, td * t, t * td, td / t, t / td, td**t, t**td]
        found += [td % t, td < t, t < td, td <= t, td >= t, td == t, t != td, (td > t) & (t > 3)]
        td += t
        td -= t / 4
        td *= t
        td /= t + 1
        td **= t
        return found

    mine, theirs = [dense(grid(3, 2) + 1, grid(3) + 1) for _ in range(2)]
    weights = torch.tensor([2.0, 3.0, 4.0])
    for got, want in zip(
        compiled(fn, backend="eager")(mine, weights), fn(theirs, weights), strict=True
    ):
        assert_holds(got, want)
    assert_holds(mine, theirs)


def test_through_inductor():
    def fn(td):
        td["n", "z"] = td["x"].sum(-1) * td["n", "y"]
        return [torch.stack([td, td * 2])[:, 1:]]

    assert_same_as_eager(fn, dense, 0.0, compiled(fn, backend="inductor"))


@pytest.mark.parametrize("kind", ["dense", "typed", "tensorclass"])
def test_new_batch_sizes_share_one_dynamic_graph(kind):
    def fn(td, rows):
        td.set(("n", "z"), td.get("x") * 2)
        return torch.cat([td[1:], td[rows] + 1]).unsqueeze(-1)

    fast = compiled(fn)
    for attempt, size in enumerate([4, 5, 6, 9, 17]):
        td, rows = BUILDERS[kind](grid(size, 2), grid(size)), torch.tensor([2, 0, 1])
        with torch.compiler.set_stance("fail_on_recompile" if attempt > 1 else "default"):
            assert_holds(fast(td.clone(), rows), fn(td, rows))


def test_names_devices_locks_and_other_entries():
    def fn(td):
        out = (td[1:] * 2).set("scaled", td["x"][1:] * td["gain"] * len(td["mode"]))
        return out.set("note", "new").lock_()

    entries = {"x": grid(3), "mode": "ab", "gain": UnbatchedTensor(torch.tensor(3.0))}
    td = TensorDict(entries, [3], device="cpu", names=["t"], lock=True)
    got = compiled(fn, backend="eager")(td)
    assert_holds(got, fn(td))
    assert got.names == ["t"] and got.is_cpu and got.is_locked


def test_per_row_objects_can_ride_along():
    def fn(td):
        return td.copy().set("y", td["x"] * 2)

    td = TensorDict(x=grid(2), word=NonTensorStack("a", "b"), batch_size=[2])
    assert_holds(compiled(fn)(td), fn(td))


def words(text):
    return TensorDict(x=grid(4), word=NonTensorStack(*text), mode="train", batch_size=[4])


@pytest.mark.parametrize(
    "fn",
    [
        lambda td, rows: td[rows],
        lambda td, rows: td[1:][::2],
        lambda td, rows: td[rows][1:].flip(0),
        lambda td, rows: td.view(2, 2).transpose(0, 1) * 2,
        lambda td, rows: torch.cat([td[rows], *td.split(3)]),
        lambda td, rows: torch.stack([td[2], td[1:][0]]),
    ],
)
def test_per_row_objects_follow_their_rows_in_a_graph(fn):
    fast = compiled(fn, backend="eager")
    for attempt, rows in enumerate(torch.tensor([[3, 0, 0], [1, 2, -1]])):
        with torch.compiler.set_stance("fail_on_recompile" if attempt else "default"):
            assert_holds(fast(words("abcd"), rows), fn(words("abcd"), rows))
    assert_holds(fast(words("wxyz"), rows), fn(words("wxyz"), rows))


def test_compiled_rows_of_objects_are_views_or_copies_as_the_tensors_are():
    td = words("abcd")
    view, copy = compiled(lambda td, rows: (td[1:], td[rows]))(td, torch.tensor([1, 1]))
    view[0] = td[3]
    copy[1] = td[0]
    assert (td["word"], copy["word"]) == (list("adcd"), ["b", "a"])


@pytest.mark.parametrize("stack_dim", [0, 1])
def test_a_lazy_stack_is_written_at_a_tensor_of_positions(stack_dim):
    def fn(buffer, rows, new):
        buffer[rows] = new
        buffer[rows[:1], rows[1:]] = 7
        buffer.set_at_("x", new["x"][:1] * 2, rows[:1])

    def build(*size):
        return TensorDict({"x": grid(*size), "n": {"y": grid(*size, 2)}}, size)

    fast = compiled(fn)
    for rows in torch.tensor([[2, 0], [1, 2]]):
        mine, theirs = build(3, 3).to_lazystack(stack_dim).clone(), build(3, 3)
        fast(mine, rows, -build(2, 3))
        fn(theirs, rows, -build(2, 3))
        assert_holds(mine, theirs)


def test_a_graph_does_not_lose_the_keys_that_only_some_members_have():
    stack = lazy_stack([TensorDict(x=0.0, extra=5.0), TensorDict(x=1.0)])
    fast = torch.compile(lambda td, rows: td[rows].flip(0), backend="eager")
    assert fast(stack, torch.tensor([1, 0]))[0]["extra"] == 5


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    ("fn", "lock", "message"),
    [
        (lambda td: td.set("y", torch.zeros(5)), False, "batch dimension mismatch"),
        (lambda td: td.set("y", td["x"]), True, "locked"),
        (lambda td: td["absent"], False, "absent"),
    ],
    ids=["shape", "lock", "key"],
)
def test_what_is_refused_in_eager_is_refused_when_compiled(fn, lock, message, fullgraph):
    td = TensorDict(x=grid(3, 3), batch_size=[3], lock=lock)
    with pytest.raises((RuntimeError, KeyError), match=None if fullgraph else message):
        torch.compile(fn, fullgraph=fullgraph, backend="eager")(td)
    assert list(td.keys()) == ["x"]


def test_a_graph_does_not_map_over_a_feature_for_a_negative_dimension():
    def fn(td):
        return torch.vmap(lambda row: row["x"], -1)(td)

    td = TensorDict(x=grid(3, 3), batch_size=[3])
    with pytest.raises(RuntimeError):
        torch.compile(fn, fullgraph=True, backend="eager")(td)
    assert torch.compile(fn, backend="eager")(td).equal(td["x"])


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_vmap_and_grad_inside_a_graph(build):
    def fn(td):
        rows = torch.vmap(lambda row: row * row.get("x").sum())(td)
        return [rows, torch.func.grad(lambda whole: whole.get("x").square().sum())(td)]

    td = build(grid(3, 2), grid(3))
    for got, want in zip(compiled(fn)(td), fn(td), strict=True):
        assert_holds(got, want)


@pytest.mark.parametrize("kind", ["dense", "lazy"])
def test_vmap_is_right_after_a_graph_break(kind):
    def double(row):
        torch._dynamo.graph_break()
        return row * 2

    fast = torch.compile(lambda td: torch.vmap(double, 1)(td), backend="eager")
    td = TensorDict(x=grid(2, 3, 3), batch_size=[2, 3])
    assert_holds(fast(td if kind == "dense" else td.to_lazystack()), td.transpose(0, 1) * 2)


@pytest.mark.parametrize("preserve", [True, False])
@pytest.mark.parametrize("ensemble", [False, True])
def test_parameters_are_swapped_inside_a_graph(ensemble, preserve):
    model, *donors = [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(3)]
    params = from_modules(*donors, as_module=True) if ensemble else from_module(donors[0])
    weight, x = model[0].weight, grid(3, 2)

    def call(params):
        with params.to_module(model, preserve_module_state=preserve):
            return model(x)

    fn = torch.vmap(call) if ensemble else call
    got, want = compiled(lambda params: fn(params))(params), fn(params)
    assert_close(got, want)
    assert_close(*[torch.autograd.grad(out.sum(), params["0", "bias"]) for out in (got, want)])
    assert model[0].weight is weight


def test_a_module_that_owns_a_tensordict_of_parameters():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.p = TensorDictParams({"w": grid(2), "n": {"b": grid(2)}})

        def forward(self, x):
            return x * self.p["w"] + self.p["n", "b"] + sum(p.sum() for p in self.parameters())

    model = Model()
    fast = compiled(model)
    fast(grid(2)).sum().backward()
    assert model.p["w"].grad.tolist() == [2, 3]
    model.p["n", "b"] = torch.ones(2)
    assert_close(fast(grid(2)), model(grid(2)))


CARRYING = {
    "apply": lambda td: td.apply(lambda x: x * 2),
    "clone and cast": lambda td: td.clone().double() + 1,
    "rows": lambda td: td[torch.tensor([2, 0])][1:] * 2,
}


@pytest.mark.parametrize("function", CARRYING.values(), ids=CARRYING)
def test_strings_that_are_only_carried_along_do_not_recompile(function):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for text in ("a", "b", "c"):
        ids = NonTensorStack(*[text + row for row in "012"])
        td = TensorDict(x=grid(3), request=text, ids=ids, batch_size=[3])
        result = compiled(td)
        assert_holds(result, function(td))
    assert len(graphs) == 1
    result.share_memory_()[0] = {"request": "new", "ids": "new"}
    assert (result[0]["request"], result[0]["ids"]) == ("new", "new")
    assert (td["request"], td["ids"]) == ("c", ["c0", "c1", "c2"])


def _block(td, scale):
    td["y"] = td["x"].sin()
    both = torch.stack([td, td]) * scale
    return TensorDict(x=both["y"].sum(0), batch_size=td.batch_size)


@pytest.mark.parametrize("operator", ["invoke_subgraph", "tag_activation_checkpoint"])
def test_a_region_takes_and_returns_tensordicts(operator):
    def on_a_copy(td, scale):
        return _block(td.copy(), scale)

    region = torch.compiler.nested_compile_region(_block)
    if operator != "invoke_subgraph":
        region = partial(checkpoint, on_a_copy, use_reentrant=False)

    def twice(x, block):
        td = block(TensorDict(x=x, batch_size=[3]), scale=x[0] * 2)
        return block(td, x[1] * 2)["x"]

    torch.compiler.reset()
    x, counter = grid(3, start=1).requires_grad_(), CompileCounterWithBackend("aot_eager")
    got, wanted = torch.compile(twice, fullgraph=True, backend=counter)(x, region), twice(x, _block)
    assert_close(got, wanted)
    assert_close(*[torch.autograd.grad(y.sum(), x) for y in (got, wanted)])
    assert counter.graphs[0].code.count(f"higher_order.{operator}(") == 2


def test_a_region_with_options_keeps_them():
    def run(hashed):
        region = torch.compiler.nested_compile_region(reuse_hash_fn=lambda td: hashed)
        block = region(lambda td: td["x"].sin())
        torch.compiler.reset()
        compiled = torch.compile(lambda td: block(td) + block(td), fullgraph=True, backend="eager")
        return compiled(TensorDict(x=grid(2)))

    assert_close(run(0), 2 * grid(2).sin())
    with pytest.raises(RuntimeError, match="constant integer"):
        run("text")


def test_a_number_that_changes_needs_no_graph_for_each_value():
    counter = CompileCounterWithBackend("aot_eager")
    scale = torch.compile(lambda td, rate: td * rate, backend=counter, fullgraph=True)
    td = TensorDict(a=grid(2), n={"b": grid(2)}, batch_size=[2])
    for rate in (0.5, 0.25, 0.125, 1.5, 2.5):
        assert_close(scale(td, rate), td * rate)
    assert counter.frame_count <= 2


@pytest.mark.parametrize("alias", [lambda td: td.data, TensorDict.detach, lambda td: td[:2]])
def test_tied_weights_change_once_in_a_graph(alias):
    def step(params, grads):
        alias(params).sub_(grads)

    weight = torch.ones(2)
    params = TensorDict(embedding=weight, head=weight, batch_size=[2])
    torch.compile(step, backend="aot_eager", fullgraph=True)(params, params / 4)
    assert weight.tolist() == [0.75, 0.75]

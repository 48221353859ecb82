"""What a container prints, as text and as HTML."""

import dataclasses
import html.parser
import inspect
import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.containers import grid, sample
from tensordict import (
    NonTensorStack,
    TensorClass,
    TensorDict,
    get_printoptions,
    lazy_stack,
    set_printoptions,
)


class NoKernels(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"printing ran {func}")


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


def gallery():
    """Return many printed trees. It runs on the PyPI release too, so it imports for itself."""
    import torch

    import tensordict as t

    class Shot(t.TensorClass):
        image: torch.Tensor
        note: str = "text"
        unset: object = None

    class State(t.TypedTensorDict):
        x: torch.Tensor

    z, td = torch.zeros, t.TensorDict
    shot, state = Shot(image=z(3, 2), batch_size=[3]), State(x=z(3), batch_size=[3])
    members = [td(a=z(2), n=td(b=z(1)), s="u", only=z(1)), td(a=z(3), n=td(b=z(1)), s="v")]
    nested = td(deep=z(3, 2, 5).long(), empty=td(batch_size=[3, 2]), batch_size=[3, 2])
    odd = {"meta": z(3, device="meta"), "table": t.UnbatchedTensor(z(5)), "info": t.MetaData(1)}
    trees = [
        td(),
        td(z=z(3, 4).bfloat16(), n=nested, s="hi", rows=t.NonTensorStack(*"abc"), batch_size=[3]),
        td(odd, [3]),
        td(x=torch.nn.Parameter(torch.arange(3.0)), i=torch.arange(2), e=z(0), device="cpu"),
        td(shot=shot, state=state, batch_size=[3]),
        shot,
        t.lazy_stack(members),
        td(stack=t.lazy_stack([td(a=z(1))] * 2)),
        t.TensorDictParams(td(w=z(2))),
        t.NonTensorStack(*[f"row {n}" for n in range(100)]),
        *[td(n={"k" * n: z(1), "b": z(1)}) for n in (20, 21, 50, 51)],
    ]
    texts = []
    for options in [{}, {"compact": False}, {"verbose": False, "sort_keys": "insertion"}]:
        with t.set_printoptions(**options):
            texts += [repr(tree) for tree in trees]
    facts = ["show_grad", "show_is_contiguous", "show_is_view", "show_storage_size", "plain"]
    with t.set_printoptions(verbose=False, show_batch_size=False, **dict.fromkeys(facts, True)):
        return [*texts, repr(trees[3])]


def test_the_text_is_that_of_the_pypi_release(pypi_release):
    code = f"{inspect.getsource(gallery)}\nimport json\nprint(json.dumps(gallery()))"
    for ours, theirs in zip(gallery(), json.loads(pypi_release.run(code)), strict=True):
        assert ours == theirs


def test_every_container_prints_without_running_a_kernel(make):
    td = make(sample(2, 3))
    # A store prints its address in place of the tree.
    text_of = TensorDict.__repr__ if "store" in make.kind else repr
    with NoKernels():
        compact, page = text_of(td), td._repr_html_()
        with set_printoptions(compact=False):
            detailed = text_of(td)
    assert compact.startswith(type(td).__name__)
    assert all(text in compact for text in ("batch_size=[2,3]", "y: f32[5]", "z: f32[2]"))
    assert "shape=torch.Size([2, 3, 5])" in detailed
    assert "f32[5]" in Page(page).texts


def test_a_long_line_is_broken():
    assert repr(sample(2).set("a_rather_long_name", "text")) == (
        "TensorDict(batch_size=[2], fields={\n"
        "    a_rather_long_name: str,\n"
        "    n: {d: [2]{z: f32[2]}, y: f32[5]},\n"
        "    x: f32[]})"
    )


def deep(levels):
    td = TensorDict({"leaf": grid(1)})
    for _ in range(levels):
        td = TensorDict({"n": td})
    return td


@pytest.mark.parametrize(
    "build",
    [
        lambda leaf: TensorDict({f"k{n}": leaf for n in range(20_000)}),
        lambda leaf: TensorDict({f"k{n}": dict.fromkeys("abcdefgh", leaf) for n in range(400)}),
        lambda leaf: lazy_stack([TensorDict({f"k{n}": leaf}) for n in range(2000)]),
        lambda leaf: deep(200),
        lambda leaf: TensorDict({"k" * 10**6: "v" * 10**6, "c": NonTensorStack("w" * 10**6)}),
    ],
    ids=["wide", "bushy", "exclusive", "deep", "long"],
)
def test_a_huge_tree_prints_in_bounded_space(build):
    td = build(grid(1))
    with set_printoptions(compact=False):
        detailed = repr(td)
    for text in (repr(td), detailed, td._repr_html_()):
        assert "..." in text
        assert len(text) < 200_000
        assert text.count("\n") < 3000


def test_the_upper_levels_are_listed_first():
    td = TensorDict({"a": {"b": 1, "c": 2}, "z": 3})
    with set_printoptions(max_entries=3, show_batch_size=False):
        assert repr(td) == "TensorDict(fields={a: {b: i64[], ... (1 more)}, z: i64[]})"
    with set_printoptions(max_entries=None):
        assert "more" not in repr(TensorDict.fromkeys(map(str, range(600))))


def test_options_come_back_after_an_error_and_after_recursion():
    before = get_printoptions()

    @set_printoptions(sort_keys=str.lower, show_grad=True)
    def fail(depth):
        assert not get_printoptions()["compact"]
        if depth:
            fail(depth - 1)
        raise LookupError(repr(TensorDict({"B": 1, "a": 2})))

    with pytest.raises(LookupError, match=r"(?s)a: .*requires_grad=False.*B: "):
        fail(2)
    assert get_printoptions() == before


def test_set_outlasts_the_call():
    with set_printoptions():
        set_printoptions(html=False).set()
        assert sample(2)._repr_html_() is None
    assert sample(2)._repr_html_() is not None


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"colour": 1}, TypeError),
        ({"sort_keys": "size"}, ValueError),
        ({"max_entries": -1}, ValueError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        set_printoptions(**options)


def test_unusual_tensors_print_with_every_fact():
    jagged = torch.nested.as_nested_tensor([grid(1), grid(2)], layout=torch.jagged)
    td = TensorDict({"j": jagged, "sparse": grid(2).to_sparse(), "meta": grid(2).to("meta")})
    with set_printoptions(plain=True, show_storage_size=True):
        assert "storage_size=12, mean=0.3333" in repr(td)


def test_html_escapes_keys_values_and_names():
    markup = '<img src=x onerror="alert(1)">&'
    td = TensorDict({markup: {markup: markup, "rows": NonTensorStack(markup)}}, [1], names=[markup])
    page = Page(lazy_stack([td, td.exclude(markup)])._repr_html_() + td._repr_html_())
    assert {tag for tag, _ in page.tags} <= {
        "div",
        "details",
        "summary",
        "ul",
        "li",
        "span",
        "b",
        "i",
    }
    assert markup in page.texts
    assert f"str = {markup!r}" in page.texts


def test_html_folds_the_deeper_levels():
    folds = [attrs for tag, attrs in Page(sample(2)._repr_html_()).tags if tag == "details"]
    assert ["open" in attrs for attrs in folds] == [True, True, False]


def test_a_field_can_be_hidden():
    class Login(TensorClass):
        user: torch.Tensor
        secret: str = dataclasses.field(default="x", repr=False)

    assert repr(Login(user=grid(1))) == "Login(batch_size=[], fields={user: f32[1]})"

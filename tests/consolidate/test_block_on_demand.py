"""A block makes a leaf when it is first read, and nothing but the cost shows that."""

import gc
import io
import pickle
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch.autograd import forward_ad

from support.blocks import CONTAINERS, Pair, grid, jagged, plain, robot
from tensordict import TensorDict, from_consolidated, lazy_stack
from tensordict_consolidate.block import cache, views

ROUTES = {
    "consolidate": lambda td: td.consolidate(),
    "message": lambda td: TensorDict.from_bytes(td.to_bytes()),
    "pickle": lambda td: pickle.loads(pickle.dumps(td.consolidate())),
    "clone": lambda td: td.consolidate().clone(),
}


@pytest.fixture(params=ROUTES)
def unread(request):
    return ROUTES[request.param]


def model(layers=5, start=0):
    layer = {"w": grid(2, 2, start=start), "b": grid(2, start=start), "n": {"steps": grid()}}
    return TensorDict({f"l{at}": layer for at in range(layers)}).clone()


def test_only_the_leaves_that_are_read_are_made(monkeypatch, tmp_path):
    td, other = model().consolidate(tmp_path / "data"), model(start=5).consolidate()
    made, leaf = [], views.Views.leaf
    monkeypatch.setattr(views.Views, "leaf", lambda *args: made.append(1) or leaf(*args))
    monkeypatch.setattr(views.Views, "leaves", None)
    td.lerp_(other, 1.0).update_(td.clone()).consolidate(tmp_path / "data")
    twins = [from_consolidated(tmp_path / "data").lock_(), TensorDict.from_bytes(td.to_bytes())]
    twins += [pickle.loads(pickle.dumps(td)), td.clone()]
    assert [list(twin.keys()) for twin in twins] == [[f"l{at}" for at in range(5)]] * 4
    assert ("l3", "w") in td
    assert [twin["l3", "b"].tolist() for twin in twins] == [[5, 6]] * 4
    assert len(made) == 5


@pytest.mark.parametrize("name", CONTAINERS)
def test_any_order_of_reading_gives_the_same_entries(name, unread):
    source = CONTAINERS[name]()
    if type(source) is not TensorDict:
        source = TensorDict(inner=source)
    td = unread(source)
    early = {key: td.get(key) for key in list(source.keys())[::-2]}
    assert plain(td) == plain(source)
    assert all(td.get(key) is entry for key, entry in early.items())


def test_a_child_that_is_made_late_has_the_lock_of_its_parent(unread):
    td = unread(model()).lock_()
    with pytest.raises(RuntimeError, match="part of a locked graph"):
        td["l1", "n"].unlock_()
    child = td["l2"]
    td.unlock_()["l3", "n", "new"] = child["new"] = grid(1)
    assert not any(level.is_locked for level in td.values())


def test_a_child_outlives_its_parent_and_nothing_waits_for_the_collector(unread):
    gc.disable()
    try:
        td = unread(model())
        child, parent = td["l1"], weakref.ref(td)
        del td
        assert parent() is None
    finally:
        gc.enable()
    assert plain(child.unlock_()) == plain(model()["l1"])


def test_only_a_locked_child_of_a_file_comes_back_locked():
    source = model()
    source["l1"].lock_()
    td = TensorDict.from_bytes(source.to_bytes())
    assert [td[key, "n"].is_locked for key in ("l0", "l1")] == [False, True]


MODES = {
    "inference": lambda read: torch.inference_mode()(read)(),
    "grad": lambda read: torch.func.grad(lambda x: (x * read()).sum())(torch.ones(2)),
    "vmap": lambda read: torch.vmap(lambda x: x * read())(torch.ones(3, 2)),
}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_a_leaf_keeps_nothing_of_the_mode_in_which_it_was_first_read(mode, whole, unread):
    td = unread(model())
    MODES[mode](lambda: (td.to_dict() if whole else td)["l1"]["b"])
    for key in ("l1", "l2"):
        leaf = td[key, "b"].add_(1).requires_grad_()
        (leaf * leaf).sum().backward()
        assert leaf.grad.tolist() == [2, 4]


def test_threads_get_the_same_leaves(unread):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(10):
            td, found, start = unread(model(30)), [], threading.Barrier(3)

            def read(walks, td=td, found=found, start=start):
                start.wait()
                levels = td.values() if walks else (td[key] for key in td.keys())
                found.append([id(level["n", "steps"]) for level in levels])

            threads = [threading.Thread(target=read, args=(at == 0,)) for at in range(3)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert found == [[id(level["n", "steps"]) for level in td.values()]] * 3
    finally:
        sys.setswitchinterval(interval)


STEPS = {
    "read": lambda td: td["l1", "w"] @ td.get("l0")["b"],
    "walk": lambda td: (td * 2)["l1", "w"],
    "keys": lambda td: sum(td[key, "b"] for key in td.keys() if key in td),
    "write": lambda td: td["l1", "b"].add_(1) + td["l1", "b"],
}


@pytest.mark.parametrize("step", STEPS)
def test_one_graph_serves_every_unread_message(step):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        STEPS[step], fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for start in range(3):
        td, wanted = ROUTES["message"](model(2, start)), model(2, start)
        assert compiled(td).equal(STEPS[step](wanted))
        assert plain(td) == plain(wanted)
    assert len(graphs) == 1


def test_compiled_code_adds_entries_to_an_unread_message_and_reads_typed_ones():
    def step(td, pair):
        td["sum"] = td["t"] + pair.x

    td = ROUTES["message"](robot())
    pair = Pair(x=grid(2), label="a", batch_size=[2]).consolidate()
    torch.compile(step, fullgraph=True, backend="eager")(td, pair)
    assert td["sum"].tolist() == [5, 7]


def test_a_lazy_stack_of_unread_blocks_acts_as_one_of_plain_members(unread):
    stack = lazy_stack([unread(robot()), unread(robot())])
    assert sorted(stack.keys()) == sorted(robot().keys())
    assert plain(stack.contiguous()) == plain(torch.stack([robot(), robot()]))


def test_a_write_to_one_leaf_does_not_stop_the_backward_pass_of_another(unread):
    td, x = unread(model()), torch.ones(2, requires_grad=True)
    loss = (x * td["l0", "b"]).sum()
    for leaf in td.exclude("l0").values(True, True):
        leaf.add_(1)
    assert torch.autograd.grad(loss, x)[0].tolist() == [0, 1]


def test_in_place_arithmetic_carries_tangents():
    td, other = model().consolidate(), model().consolidate()
    with forward_ad.dual_level():
        other["l0", "b"].copy_(forward_ad.make_dual(grid(2), torch.ones(2)))
        td.add_(other).mul_(2)
        tangents = [forward_ad.unpack_dual(td.clone()[key, "b"]).tangent for key in ("l0", "l1")]
        assert (tangents[0].tolist(), tangents[1]) == ([2, 2], None)


def test_the_leaves_of_a_clone_have_the_values_of_its_moment_and_storages_of_their_own():
    td = robot().set("s", "text").consolidate()
    twin = td.clone()
    td.zero_().set_("s", "other")
    assert plain(twin) == plain(robot().set("s", "text"))
    assert not (twin.is_locked or twin.is_consolidated())
    assert all(leaf.untyped_storage().nbytes() == leaf.nbytes for leaf in twin._leaves())
    torch.save(td.clone().to_dict(), io.BytesIO())


def test_a_clone_that_was_changed_gives_its_changes_back():
    td, wanted = model().consolidate(), model()
    twin = td.clone()
    for tree in (twin, wanted):
        tree["l1", "b"].add_(7)
        tree["l2"]["w"] = grid(2, 2).t()
        tree.mul_(2)
    assert plain(td.update_(twin)) == plain(wanted)
    twin = td.clone()
    twin["l1", "b"].zero_()
    assert td.update_(twin)["l1", "b"].tolist() == twin.clone()["l1", "b"].tolist() == [0, 0]


def test_a_move_to_its_own_device_keeps_the_leaves():
    td = model().consolidate()
    twin = td.to("cpu")
    assert twin.is_consolidated()
    assert twin["l0", "w"] is td["l0", "w"]


@pytest.mark.parametrize("route", ["consolidate", "message", "pickle"])
def test_jagged_leaves_go_on_sharing_their_offsets(route):
    tokens = jagged(grid(3), [0, 1, 3])
    td = ROUTES[route](TensorDict(a=tokens, n={"b": tokens * 2}, batch_size=[2]))
    for twin in (td, pickle.loads(pickle.dumps(td)), td.to("cpu")):
        assert (twin["n", "b"] + twin["a"]).values().tolist() == [0, 3, 6]


@pytest.mark.parametrize("leaves", [1, 200])
def test_the_cache_of_layouts_keeps_to_its_size(leaves, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    trees = [
        TensorDict({(f"{at}-{key // 4}", f"k{key}"): grid(key + 1) for key in range(leaves)})
        for at in range(20 + 400 // leaves)
    ]
    TensorDict.from_bytes(trees[0].to_bytes())
    tracemalloc.start()
    for td in trees:
        TensorDict.from_bytes(td.to_bytes()).lock_().zero_()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert 0 < held < cache.MAX_BYTES


def test_leaves_keep_their_values_when_one_of_them_is_moved_to_shared_memory(unread):
    td, other = unread(model()), model(start=5).consolidate()
    early = td["l0", "w"]
    td["l1"].share_memory_()
    td.add_(other)
    assert plain(td) == plain(model() + model(start=5))
    assert td["l0", "w"] is early
    assert all(leaf.is_shared() for leaf in td.share_memory_().values(True, True))

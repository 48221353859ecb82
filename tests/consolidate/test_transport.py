"""Tensordicts between two and three real gloo ranks."""

import contextlib
import itertools
import pickle
import threading
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.ranks import on_ranks
from support.stores import grid, plain, ragged
from tensordict_consolidate.transport import RankMismatchError
from tensordict_core import IndexView, NonTensorData, NonTensorStack, TensorDict, lazy_stack
from tensordict_core.backend import FixedCells
from tensordict_typed import TensorClass, TypedTensorDict


class Step(TensorClass):
    x: torch.Tensor
    label: str


class State(TypedTensorDict):
    x: torch.Tensor


def sample(seed):
    entries = {
        "flag": grid(2) == seed,
        "a": (grid(3, 2) + seed).t(),
        "n": {"half": grid(2, 1, dtype=torch.bfloat16) + seed, "z": grid(2) * 1j + seed},
        "none": grid(2, 0),
        "b": grid(2, 3) * seed,
        "shared": NonTensorData(("seed", seed), batch_size=[2]),
        "words": NonTensorStack(f"{seed}a", f"{seed}b"),
    }
    return TensorDict(entries, [2], names=["row"])


def numbers(scale):
    return (
        TensorDict({"a": grid(3, 2).t(), "n": {"i": grid(2).long()}, "b": grid(2, 3) + 1}, [2])
        * scale
    )


def backwards(td):
    return TensorDict(dict(reversed(list(td.items()))), td.batch_size)


def in_order_of(td, model):
    return TensorDict({key: td.get(key) for key in model.keys()}, td.batch_size, names=model.names)


@contextlib.contextmanager
def spy(name):
    """Collect the size in bytes of each tensor that goes through one function of torch."""
    sizes, real = [], getattr(dist, name)

    def counted(tensor, *args, **kwargs):
        sizes.append(tensor.nbytes)
        return real(tensor, *args, **kwargs)

    with mock.patch.object(dist, name, counted):
        yield sizes


def test_send_writes_in_place_by_key_whatever_the_layouts():
    forms = [
        lambda td: td,
        backwards,
        TensorDict.consolidate,
        lambda td: backwards(td).consolidate(),
    ]

    @on_ranks(2)
    def _(rank):
        for theirs in forms:
            for ours in forms:
                if rank == 0:
                    theirs(sample(1)).send(1)
                    continue
                td = ours(sample(0))
                leaf = td["a"]
                assert td.recv(0) == 0
                assert td["a"] is leaf
                assert plain(in_order_of(td, sample(1))) == plain(sample(1))


def test_send_reaches_every_kind_of_container():
    def jagged(seed):
        rows = [grid(2) * seed, grid(1)]
        return TensorDict(j=torch.nested.nested_tensor(rows, layout=torch.jagged), batch_size=[2])

    @on_ranks(2)
    def _(rank):
        stack, parent = ragged() * rank, TensorDict(x=grid(4, 2) * rank, batch_size=[4])
        step = Step(x=torch.nn.Parameter(grid(2) * rank), label=str(rank), batch_size=[2])
        nested = jagged(rank)
        for td in (stack, IndexView(parent, [3, 1]), step, nested, TensorDict()):
            td.send(0) if rank else td.recv(1)
        assert list(map(plain, stack)) == list(map(plain, ragged()))
        assert rank or parent["x"].tolist() == [[0, 0], [2, 3], [0, 0], [6, 7]]
        assert (step.x.tolist(), step.label) == ([0, 1], "1")
        assert [row.tolist() for row in nested["j"].unbind()] == [[0, 1], [0]]


def test_how_many_messages_carry_the_data():
    @on_ranks(2)
    def _(rank):
        td = TensorDict({f"k{i}": grid(16) * rank for i in range(50)})
        td["big"] = grid(2**19) * rank
        for source, as_one, expected in [
            (td, False, 2),
            (td, True, 1),
            (td.consolidate(), False, 1),
        ]:
            if rank:
                with spy("isend") as sizes:
                    source.send(0, consolidated=as_one)
                assert (len(sizes[2:]), sum(sizes[2:])) == (expected, 50 * 64 + 2**21)
            else:
                source.zero_().recv(1)
                assert (source["k49"][-1], source["big"][-1]) == (15, 2**19 - 1)
        with spy("broadcast") as sizes:
            td.broadcast(1)
        assert len(sizes) == 3


def test_transfers_in_the_background_keep_their_order_and_do_not_block():
    @on_ranks(2)
    def _(rank):
        other, inboxes = 1 - rank, [sample(0) for _ in range(3)]
        works = [work for td in inboxes[:2] for work in td.irecv(other, return_premature=True)]
        assert not works[0].is_completed()
        with pytest.raises(TimeoutError):
            works[0].wait(timedelta(milliseconds=1))
        dist.barrier()
        sample(1).send(other)
        works += [work for seed in (2, 3) for work in sample(seed).isend(other, return_early=True)]
        inboxes[2].irecv(other)
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert list(map(plain, inboxes)) == [plain(sample(seed)) for seed in (1, 2, 3)]

        tags = [{"init_tag": 7}, {"init_tag": 7, "pseudo_rand": True}]
        if rank:
            works = [sample(n).isend(0, return_early=True, **tag)[0] for n, tag in enumerate(tags)]
            assert all(work.wait() for work in works)
        else:
            assert inboxes[1].recv(1, **tags[1]) != inboxes[0].recv(1, **tags[0]) == 7
            assert [td["shared"][1] for td in inboxes[:2]] == [0, 1]


DISAGREEMENTS = {
    "'b'": lambda td: td.set("b", grid(2, 4)),
    "'a'": lambda td: td.set("a", td["a"].int()),
    "'extra'": lambda td: td.set("extra", grid(2)),
    r"\('n', 'i'\)": lambda td: td.rename_key_(("n", "i"), ("n", "j")),
}


def test_ranks_that_disagree_all_get_the_key_and_stay_in_step():
    @on_ranks(3)
    def _(rank):
        for key, change in DISAGREEMENTS.items():
            td = change(numbers(2)) if rank == 2 else numbers(1)
            rows = lazy_stack([numbers(1), numbers(1)]).contiguous() if rank == 0 else td
            before = plain(td), plain(rows)
            calls = [
                td.all_reduce,
                lambda td=td: td.reduce(0),
                lambda rows=rows: rows.gather_and_stack(0),
            ]
            calls += [
                [],
                [lambda td=td: td.send(2)],
                [lambda td=td: td.irecv(1, return_premature=True)[0].wait()],
            ][rank]
            for call in calls:
                with pytest.raises(RankMismatchError, match=key):
                    call()
            assert (plain(td), plain(rows)) == before
        with pytest.raises(RankMismatchError, match="MAX"):
            numbers(1).all_reduce(dist.ReduceOp.MAX if rank else None)
        with pytest.raises(RankMismatchError, match="one row for each"):
            numbers(1)[:1].gather_and_stack(0)


def test_a_rank_that_fails_alone_leaves_no_other_waiting():
    @on_ranks(2)
    def _(rank):
        td = numbers(1)
        if rank:
            td.set_non_tensor("culprit", threading.Lock())
        expanded = TensorDict(culprit=grid(1).expand(3) if rank else grid(3))
        calls = [
            lambda: td.broadcast(1),
            lambda: td.scatter(1, [numbers(1), td]),
            td.all_gather,
            lambda: td.gather_and_stack(0),
            lambda: td.send(0) if rank else td.recv(1),
            lambda: td.init_remote(0) if rank else TensorDict.from_remote_init(1),
            expanded.all_reduce,
            lambda: expanded.recv(0) if rank else expanded.send(1),
        ]
        for call in calls:
            with pytest.raises(RuntimeError, match="culprit"):
                call()
        with pytest.raises((ValueError, RuntimeError), match="each of the 2 ranks"):
            td.scatter(0, [td])
        with pytest.raises(RuntimeError, match="needs a consolidated"):
            td.recv(0, consolidated=True) if rank else td.send(1)


def test_bad_arguments():
    @on_ranks(2)
    def _(rank):
        td = numbers(1)
        calls = {
            "exactly one": td.send,
            "needs the group": lambda: td.recv(group_src=0),
            "another rank": lambda: td.send(rank),
            "not in the process group": lambda: td.broadcast(2),
            "init_tag": lambda: td.send(1 - rank, init_tag=-1),
            "needs dst": td.init_remote,
            "bucket_bytes": lambda: td.all_reduce(bucket_bytes=0),
            "async_op": lambda: td.reduce(0, return_premature=True),
        }
        for text, call in calls.items():
            with pytest.raises(ValueError, match=text):
                call()


def test_whole_tensordicts_arrive_with_no_pickle():
    def nested():
        return sample(1).set("step", Step(x=grid(2), label="go", batch_size=[2]))

    @on_ranks(3)
    @mock.patch.object(pickle, "Unpickler", None)
    @mock.patch.object(pickle, "loads", None)
    def _(rank):
        for td in (
            nested(),
            nested()["step"],
            State(x=grid(2)),
            nested().consolidate(),
            TensorDict(),
        ):
            result = (td if rank == 1 else TensorDict()).broadcast(1)
            assert (type(result), plain(result)) == (type(td), plain(td))
            assert result.is_consolidated()
        assert type(nested().broadcast(0)["step"]) is Step
        assert list(map(plain, ragged().broadcast(2))) == list(map(plain, ragged()))

        each = [sample(5), TensorDict(), nested()]
        assert list(map(plain, each[rank].all_gather())) == list(map(plain, each))
        assert plain(TensorDict().scatter(2, each if rank == 2 else None)) == plain(each[rank])

        if rank == 0:
            sample(1).init_remote(use_broadcast=True)
            nested().init_remote(1)
            nested().update(sample(2)).send(1, consolidated=True)
            return
        assert plain(TensorDict.from_remote_init(0, use_broadcast=True)) == plain(sample(1))
        if rank == 1:
            inbox = TensorDict.from_remote_init(0, device="cpu")
            assert plain(inbox) == plain(nested())
            inbox.recv(0, consolidated=True)
            assert plain(inbox.exclude("step")) == plain(sample(2))


def test_gather_and_stack():
    @on_ranks(3)
    def _(rank):
        expected = torch.stack([sample(0), sample(2)])
        rows = [torch.stack([sample(7), sample(8)]), lazy_stack([sample(7), sample(8)])]
        for td in (*rows, TensorDict(batch_size=[2, 2])):
            result = (td if rank == 1 else sample(rank)).gather_and_stack(1)
            assert result is (td if rank == 1 else None)
            assert rank != 1 or plain(td)[2:] == plain(expected)[2:]


@pytest.mark.parametrize("size", [2, 3])
def test_reductions(size):
    total = sum(range(1, size + 1))

    @on_ranks(size)
    def _(rank):
        for bucket_bytes, collectives in [(None, 2), (24, 3)]:
            td = backwards(numbers(rank + 1)) if rank else numbers(1).set("s", "mine")
            numbers(1).all_reduce()
            with spy("all_reduce") as sizes:
                td.all_reduce(bucket_bytes=bucket_bytes)
            assert len(sizes) == 1 + collectives
            assert plain(in_order_of(td, numbers(1))) == plain(numbers(total))

        td = numbers(rank + 1).consolidate()
        works = td.all_reduce(dist.ReduceOp.MAX, async_op=True)
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert plain(td)[2:] == plain(numbers(size))[2:]

        for options in ({}, {"async_op": True}, {"async_op": True, "return_premature": True}):
            td = numbers(rank + 1)
            for work in td.reduce(1, **options, bucket_bytes=1) or ():
                work.wait()
            assert plain(td) == plain(numbers(total if rank == 1 else rank + 1))

        weight, parent = torch.nn.Parameter(grid(4) + 1), TensorDict(x=grid(4), batch_size=[4])
        td = TensorDict(a=weight, tied=weight, stack=ragged(), view=IndexView(parent, [3, 1]))
        td["sparse"] = torch.eye(2).to_sparse()
        td["large"] = torch.ones(2**18)
        td.all_reduce(bucket_bytes=1)
        assert td["large"].eq(size).all()
        assert torch.equal(weight, (grid(4) + 1) * size)
        assert list(map(plain, td["stack"])) == list(map(plain, ragged() * size))
        assert parent["x"].tolist() == [0, size, 2, 3 * size]
        assert torch.equal(td["sparse"].to_dense(), torch.eye(2) * size)


def test_leaves_that_overlap_are_reduced_once():
    cuts = [
        lambda x: (x[:-1], x[1:]),
        lambda x: (x[:3], x),
        lambda x: (x, x[2:3], x[4:]),
        lambda x: (x[::2], x[1::2], x[-2:]),
    ]

    @on_ranks(2)
    def _(rank):
        for cut, size, bucket_bytes in itertools.product(cuts, [8, 2**19], [None, 1]):
            frames = torch.arange(float(size))
            # The ranks need not agree on which leaves share memory.
            views = [view.clone() if rank else view for view in cut(frames)]
            td = TensorDict(dict(zip("abc", views)))
            expected = td * 2
            td.all_reduce(bucket_bytes=bucket_bytes)
            assert (td == expected).all()


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_sparse_leaf_is_reduced_once(requires_grad):
    @on_ranks(2)
    def _(rank):
        for keys, async_op in itertools.product(["a", "abc"], [False, True]):
            sparse = torch.eye(2).to_sparse().requires_grad_(requires_grad)
            td = TensorDict(dict.fromkeys(keys, sparse))
            for work in td.all_reduce(async_op=async_op) or ():
                work.wait()
            assert td["a"] is sparse
            assert torch.equal(sparse.to_dense(), torch.eye(2) * 2), keys


def test_a_reduction_changes_every_leaf_or_none():
    @on_ranks(2)
    def _(rank):
        td = TensorDict(a=grid(2), flag=torch.tensor([True, False, rank == 1]), n=grid(2).short())
        td.all_reduce()
        assert (td["n"].dtype, td["n"].tolist()) == (torch.int16, [0, 2])
        assert td["flag"].view(torch.uint8).tolist() == [1, 0, 1]
        for odd, op in [
            (grid(2).to(torch.uint16), None),
            (grid(2).to(torch.float8_e4m3fn), None),
            (grid(2) * 1j, dist.ReduceOp.MAX),
            (grid(2).long(), dist.ReduceOp.AVG),
            (torch.eye(2).to_sparse(), dist.ReduceOp.MAX),
        ]:
            td = TensorDict(a=grid(2) + rank, b=torch.ones(2**18), odd=odd)
            for call in (td.all_reduce, partial(td.reduce, 0)):
                with pytest.raises(RuntimeError, match="'odd'"):
                    call(op)
                assert (td["a"].tolist(), td["b"].max()) == ([rank, rank + 1], 1)


def test_a_reduction_into_a_replaced_file_is_refused(tmp_path):
    @on_ranks(2)
    def _(rank):
        td = TensorDict(a=grid(2)).consolidate(tmp_path / str(rank))
        if rank:
            TensorDict(a=grid(2)).consolidate(tmp_path / str(rank))
        with pytest.raises(RuntimeError, match="was replaced"):
            td.all_reduce()
        assert td["a"].tolist() == [0, 1]


def jagged_pair(lengths, scale):
    first = torch.nested.nested_tensor([grid(n) * scale for n in lengths], layout=torch.jagged)
    return TensorDict(a=first, b=first + 1, x=grid(2) * scale, batch_size=[2])


def test_jagged_leaves_keep_their_lengths_and_go_on_sharing_them():
    def sums(td):
        return [row.tolist() for row in (td["a"] + td["b"]).unbind()]

    @on_ranks(2)
    def _(rank):
        td = jagged_pair([1, 2], rank)
        results = [td.broadcast(1), td.all_gather()[1], td.scatter(1, [td, td])]
        for own in (td.clone(), td.consolidate()):
            own.send(0) if rank else own.recv(1)
            results.append(own)
        td.all_reduce()
        assert [sums(result) for result in results] == [[[1], [1, 3]]] * len(results)
        assert sums(td) == [[2], [2, 4]]

        other = jagged_pair([1 + rank, 2 - rank], rank + 1)
        before = sums(other)
        for call in (other.all_reduce, lambda: other.send(0) if rank else other.recv(1)):
            with pytest.raises(RankMismatchError, match="'a'.*row lengths"):
                call()
            assert (sums(other), other["x"][1]) == (before, rank + 1)


def test_autograd_sees_that_a_saved_leaf_was_overwritten():
    @on_ranks(2)
    def _(rank):
        for td in (TensorDict(a=grid(2)), TensorDict(a=grid(2), b=grid(3)).consolidate()):
            for write in (td.all_reduce, lambda td=td: TensorDict.recv(td, 1)):
                loss = (torch.ones(2, requires_grad=True) * td["a"]).sum()
                if rank and write != td.all_reduce:
                    td.send(0)
                    continue
                write()
                with pytest.raises(RuntimeError, match="modified by an inplace"):
                    loss.backward()


def test_tensors_do_not_arrive_without_their_objects():
    def fixed(td):
        words = td.get("words")
        words._move_cells(FixedCells(words._own_cells(), "They are fixed."))
        return td

    @on_ranks(3)
    def _(rank):
        td = sample(rank) if rank else fixed(sample(0))
        if rank < 2:
            with pytest.raises(RuntimeError, match="'words'.*fixed"):
                td.send(0) if rank else td.recv(1)
        rows = lazy_stack([sample(7), fixed(sample(8))])
        with pytest.raises(RuntimeError, match="fixed"):
            (td if rank else rows).gather_and_stack(0)
        assert [plain(td), *map(plain, rows)] == [plain(sample(seed)) for seed in (rank, 7, 8)]


def test_a_dtensor_is_refused_on_every_rank():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    @on_ranks(2)
    def _(rank):
        shards = distribute_tensor(grid(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        td = TensorDict(a=grid(2) + rank, n={"w": shards})
        calls = [td.all_reduce, td.all_gather, lambda: td.broadcast(0)]
        for call in (*calls, lambda: td.send(0) if rank else td.recv(1)):
            with pytest.raises(RuntimeError, match=r"\('n', 'w'\).*DTensor"):
                call()
        assert (td["a"][0], shards.full_tensor().tolist()) == (rank, [0, 1, 2, 3])


def test_a_backend_without_tags_does_not_swap_two_transfers():
    isend, irecv = dist.isend, dist.irecv

    # As NCCL does, these match messages by their order alone. Answers keep their own tag.
    @on_ranks(2)
    @mock.patch.object(dist, "isend", lambda *given: isend(*given[:3], given[3] >> 30))
    @mock.patch.object(dist, "irecv", lambda *given: irecv(*given[:3], given[3] >> 30))
    def _(rank):
        td = numbers(rank)
        with pytest.raises(RankMismatchError, match="has the tag 1, and this call wants 2"):
            td.send(0, init_tag=1) if rank else td.recv(1, init_tag=2)
        assert plain(td) == plain(numbers(rank))
        td.send(0, init_tag=2) if rank else td.recv(1, init_tag=2)
        assert plain(td) == plain(numbers(1))


def test_a_part_of_a_block_is_received_without_its_neighbours():
    def tree(seed):
        part = {"a": grid(2) + seed, "b": grid(1).char() + seed, "c": grid(2).double() + seed}
        return TensorDict(
            x=grid(2) + seed, n=part, y=grid(1).char() + seed, z=grid(1).double() + seed
        )

    @on_ranks(2)
    def _(rank):
        td = tree(rank).consolidate()
        td["n"].send(0) if rank else td["n"].recv(1)
        assert plain(td) == plain(tree(rank).set("n", tree(1)["n"]))


def test_a_subgroup_and_a_group_that_is_not_registered(tmp_path):
    @on_ranks(3)
    def _(rank):
        group, td = dist.new_group([1, 2]), numbers(rank)
        td.all_reduce(group=group)
        assert plain(td) == plain(numbers(3 if rank else 0))
        if rank == 0:
            with pytest.raises(ValueError, match="not in the process group"):
                td.all_gather(group=group)
            return
        assert plain(numbers(rank).broadcast(2, group=group))[2:] == plain(numbers(2))[2:]
        assert td.scatter(2, [numbers(1), numbers(2)], group=group)["b"][0, 0] == rank
        rows = numbers(rank).unsqueeze(0) if rank == 2 else numbers(rank)
        rows.gather_and_stack(2, group)
        assert rows["b"].max() == 6

        alone = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "store"), 2), rank - 1, 2)
        for handle in (group, alone):
            td = numbers(rank)
            td.send(group=handle, group_dst=1) if rank == 1 else td.recv(group=handle, group_src=0)
            assert plain(td) == plain(numbers(1))


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "gloo"])
def test_buffers_are_where_the_backend_needs_them(backend, monkeypatch):
    from tensordict_consolidate.transport._work import Background

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        for device in ("cuda", "cpu"):
            td = sample(1).to(device)
            results = [td.broadcast(0), *td.all_gather(), td.scatter(0, [td], device="cuda")]
            assert list(map(plain, results)) == [plain(td)] * 3
            assert results[-1]["a"].is_cuda
            td = numbers(1).to(device)
            td.all_reduce()
            assert all(work.wait() for work in td.reduce(0, async_op=True, return_premature=True))
            assert (plain(td), td["a"].device.type) == (plain(numbers(1)), device)
    finally:
        dist.destroy_process_group()
    leaf = torch.ones(2**20, device="cuda")
    Background(lambda: leaf.mul_(2), leaf.device).wait()
    assert leaf.eq(2).all()

"""Transfers between the ranks of a process group, and the way to a Redis server."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, cast

from tensordict_core._arguments import DeviceLike
from tensordict_core._ops.admission import Admission
from tensordict_core._upward import consolidate_package

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Distributed(Admission):
    """Declares the methods. ``tensordict_consolidate`` does the work."""

    def send(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> None:
        """Send all entries to a rank that calls ``recv`` or ``irecv`` on a tensordict like this.

        A description goes ahead of the data. The data of a consolidated tensordict is one message.
        Otherwise small leaves are packed together, and large ones go from where they are.

        Args:
            dst: The global rank of the receiver.
            group: The process group. By default, the world.
            group_dst: The rank of the receiver within ``group``, instead of ``dst``. The group
                then need not be registered with ``torch.distributed``.
            init_tag: Tells this transfer from others between the same two ranks. The receiver
                gives the same one.
            pseudo_rand: Scramble the tag, to keep clear of the small ones that other code uses.
                The receiver does the same.
            consolidated: Send the data as one message, even if that takes a copy of all of it.

        Raises:
            RankMismatchError: If the receiver has other keys, shapes or dtypes. With NCCL only the
                receiver raises it.
            ValueError: Unless exactly one of ``dst`` and ``group_dst`` is given.
        """
        route = (group, dst, group_dst, init_tag, pseudo_rand)
        consolidate_package().send(self, route, False, consolidated)

    def isend(
        self,
        dst: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_dst: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        return_early: bool = False,
        consolidated: bool = False,
    ) -> Any:
        """Act as :meth:`send`, or start the transfer and return at once.

        Args:
            dst: The global rank of the receiver.
            group: The process group. By default, the world.
            group_dst: The rank of the receiver within ``group``, instead of ``dst``.
            init_tag: As in :meth:`send`.
            pseudo_rand: As in :meth:`send`.
            return_early: Do not wait. Leave the tensors alone until ``wait()`` of each work object
                has returned. That is then where the errors of :meth:`send` are raised.
            consolidated: As in :meth:`send`.

        Returns:
            With ``return_early``, a list of work objects. Otherwise the last tag used, or ``None``
            with ``consolidated``.
        """
        route = (group, dst, group_dst, init_tag, pseudo_rand)
        return consolidate_package().send(self, route, return_early, consolidated)

    def recv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> int | None:
        """Write what ``send`` or ``isend`` sends into the entries here, non-tensor ones included.

        Entries are matched by key, in any order.

        Args:
            src: The global rank of the sender.
            group: The process group. By default, the world.
            group_src: The rank of the sender within ``group``, instead of ``src``.
            init_tag: That of the sender.
            pseudo_rand: That of the sender.
            consolidated: Insist that this tensordict is consolidated. If it is, and the sender's
                block is laid out alike, the data lands in it with no copy.

        Returns:
            The last tag used, or ``None`` with ``consolidated``.

        Raises:
            RankMismatchError: If the sender has other keys, shapes or dtypes. It names the key.
                Nothing is written, and the group stays usable.
            ValueError: Unless exactly one of ``src`` and ``group_src`` is given.
        """
        route = (group, src, group_src, init_tag, pseudo_rand)
        tag: int | None = consolidate_package().recv(self, route, False, consolidated)
        return tag

    def irecv(
        self,
        src: int | None = None,
        *,
        group: ProcessGroup | None = None,
        group_src: int | None = None,
        return_premature: bool = False,
        init_tag: int = 0,
        pseudo_rand: bool = False,
        consolidated: bool = False,
    ) -> list[Any] | None:
        """Act as :meth:`recv`, or have a thread receive and return at once.

        Args:
            src: The global rank of the sender.
            group: The process group. By default, the world.
            group_src: The rank of the sender within ``group``, instead of ``src``.
            return_premature: Return a list of work objects at once. The entries are there once
                ``wait()`` has returned, which is then where the errors of :meth:`recv` are raised.
            init_tag: That of the sender.
            pseudo_rand: That of the sender.
            consolidated: As in :meth:`recv`.
        """
        route = (group, src, group_src, init_tag, pseudo_rand)
        works = consolidate_package().recv(self, route, return_premature, consolidated)
        return works if return_premature else None

    def init_remote(
        self,
        dst: int | None = None,
        group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
        use_broadcast: bool = False,
    ) -> None:
        """Send this tensordict to a rank that does not know its structure.

        That rank calls ``from_remote_init``.

        Args:
            dst: The global rank of the receiver.
            group: The process group. By default, the world.
            device: Where to gather the leaves into one block, if the group can send from there.
            use_broadcast: Send to every rank of the group, instead of ``dst``.

        Raises:
            ValueError: If there is no ``dst`` and no ``use_broadcast``.
        """
        consolidate_package().init_remote(self, dst, group, device, use_broadcast)

    @classmethod
    def from_remote_init(
        cls,
        src: int,
        group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
        use_broadcast: bool = False,
    ) -> Self:
        """Return what ``init_remote`` sends, consolidated, and so ready for ``recv``.

        Args:
            src: The global rank of the sender.
            group: The process group. By default, the world.
            device: The device of the result. By default, the one that the group receives on.
            use_broadcast: That of the sender.

        Raises:
            RuntimeError: If the sender could not encode its data, or called another operation.
        """
        received = consolidate_package().from_remote_init(src, group, device, use_broadcast)
        return cast(Self, cls._adopt(received))

    def broadcast(
        self, src: int, *, group: ProcessGroup | None = None, device: DeviceLike | None = None
    ) -> Self:
        """Return the tensordict of rank ``src`` on every rank, consolidated.

        The other ranks may call this on an empty tensordict: theirs is neither read nor changed.
        Non-tensor entries and typed classes arrive too. Nothing is pickled or imported.

        Args:
            src: The global rank that sends. It gets a copy, or itself if it is consolidated.
            group: The process group. By default, the world.
            device: The device of the result. By default, the one that the block travels on.

        Raises:
            TypeError: On ``src``, if an entry cannot be encoded. The others get a ``RuntimeError``.
        """
        return cast(Self, consolidate_package().broadcast(self, src, group, device))

    def scatter(
        self,
        src: int,
        tensordicts: Sequence[Any] | None = None,
        *,
        group: ProcessGroup | None = None,
        device: DeviceLike | None = None,
    ) -> Self:
        """Return, on each rank, its own item of the list that rank ``src`` gives.

        This tensordict is neither read nor changed. The items may differ in any way.

        Args:
            src: The global rank that sends.
            tensordicts: On ``src``, one for each rank of the group.
            group: The process group. By default, the world.
            device: The device of the result.

        Raises:
            ValueError: On ``src``, if the list has another length. The others get a
                ``RuntimeError``.
        """
        return cast(Self, consolidate_package().scatter(src, tensordicts, group, device))

    def all_gather(self, *, group: ProcessGroup | None = None) -> list[Any]:
        """Return a consolidated copy of the tensordict of each rank. They may differ in any way.

        Args:
            group: The process group. By default, that of all ranks.

        Raises:
            UnstorableError: On a rank that cannot encode an entry. Others get a ``RuntimeError``.
        """
        gathered: list[Any] = consolidate_package().all_gather(self, group)
        return gathered

    def gather_and_stack(self, dst: int, group: ProcessGroup | None = None) -> Self | None:
        """Write the tensordicts of the other ranks into the rows of the one on rank ``dst``.

        Args:
            dst: The global rank that receives. Its tensordict has one row for each other rank. If
                it has no entries, it takes those that arrive.
            group: The process group. By default, the world.

        Returns:
            This tensordict on ``dst``, and ``None`` elsewhere.

        Raises:
            RankMismatchError: On every rank, if one does not fit its row. Nothing is written.
        """
        return cast("Self | None", consolidate_package().gather_and_stack(self, dst, group))

    def all_reduce(
        self,
        op: Any = None,
        *,
        group: ProcessGroup | None = None,
        async_op: bool = False,
        bucket_bytes: int | None = None,
    ) -> list[Any] | None:
        """Reduce each tensor over all ranks, in place. Non-tensor entries stay as they are.

        The ranks first compare a digest of their keys, shapes and dtypes, in one small collective
        that blocks. Then the leaves of each dtype are reduced together, in buckets.

        Args:
            op: A ``torch.distributed.ReduceOp``. By default, the sum.
            group: The process group. By default, the world.
            async_op: Return one work object for each bucket. Its ``wait()`` writes the results.
            bucket_bytes: The size of a bucket, 25 MiB by default. A larger leaf goes alone.

        Raises:
            RankMismatchError: On every rank, if they differ. It names the key, and nothing changes.
            RuntimeError: If the backend cannot apply ``op`` to some leaf. Nothing changes.
        """
        works: list[Any] | None = consolidate_package().reduce(
            self, None, op, group, bucket_bytes, at_once=async_op, wait=not async_op
        )
        return works

    def reduce(
        self,
        dst: int,
        op: Any = None,
        async_op: bool = False,
        return_premature: bool = False,
        group: ProcessGroup | None = None,
        *,
        bucket_bytes: int | None = None,
    ) -> list[Any] | None:
        """Act as :meth:`all_reduce`, but change the tensors of one rank only.

        Args:
            dst: The global rank that gets the results.
            op: A ``torch.distributed.ReduceOp``. By default, the sum.
            async_op: Reduce the buckets at the same time.
            return_premature: With ``async_op``, return their work objects instead of waiting.
            group: The process group. By default, the world.
            bucket_bytes: The size of a bucket, 25 MiB by default. A larger leaf goes alone.

        Raises:
            RankMismatchError: On every rank, if they differ. It names the key, and nothing changes.
            ValueError: If ``return_premature`` comes without ``async_op``.
        """
        if return_premature and not async_op:
            raise ValueError("return_premature=True needs async_op=True.")
        works: list[Any] | None = consolidate_package().reduce(
            self, dst, op, group, bucket_bytes, at_once=async_op, wait=not return_premature
        )
        return works

    def to_store(self, *, device: DeviceLike | None = None, **options: Any) -> Any:
        """Copy this tensordict to a Redis server, and return the store that reads and writes it.

        Args:
            device: Where reads go. By default, the device of this tensordict.
            **options: The keywords of ``TensorDictStore``, such as ``host`` and ``port``, and
                ``overwrite=True`` to replace entries that the store ``td_id`` has already.

        Returns:
            A ``TensorDictStore``, or for a lazy stack a ``LazyStackedTensorDictStore``.

        Raises:
            StoreUnavailableError: If the server cannot be reached.
            TypeError: If an entry cannot be stored. The message names it, and nothing is written.
        """
        return consolidate_package().TensorDictStore.from_tensordict(self, device=device, **options)

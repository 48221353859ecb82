"""Every writer against every fault: the path holds the whole old version or the whole new one."""

import itertools
import os
import random
import signal
import stat
import sys
import threading
import traceback
from pathlib import Path

import pytest
import torch

from support import example_format, formats
from support.formats import APPENDER, CONVERTERS, SHARDED, WRITERS, on_server
from tensordict import NonTensorStack, TensorDict
from tensordict_consolidate import FormatError

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

ROWS, KILLS = 2048, 8
EVERY_WRITER = (
    WRITERS
    | CONVERTERS
    | {"append_memmap": APPENDER, "sharded_checkpoint": SHARDED, "example": example_format.WRITER}
    | {"write_stream": formats.STREAM, "pack": formats.PACKER, "unpack": formats.UNPACKER}
)
FROM_DISK = ("pack", "unpack")
# The modules of the functions that reach the file system or a server.
SYSTEM_CALLS = ("posix", "fcntl", "io", "_io", "socket")


def version(number):
    """Every entry tells the version. The values do not compress."""
    noise = torch.randint(2**40, (3, ROWS), generator=torch.Generator().manual_seed(0))
    a, b, c = noise + number
    words = NonTensorStack(*[f"v{number}"] * ROWS)
    return TensorDict(a=a, n={"b": b}, words=words, z=c, batch_size=[ROWS])


VERSIONS = [version(number) for number in range(3)]


class Place:
    """A path that holds version 0 at first."""

    def __init__(self, writer, folder):
        self.sources = [writer.source(data, folder / str(at)) for at, data in enumerate(VERSIONS)]
        self.writer, self.folder, self.path = writer, folder, folder / f"data{writer.suffix}"
        self.write(0)
        self.names = self.listing()

    def write(self, number):
        self.writer.write(self.sources[number], self.path)

    def read(self):
        return number_of(self.writer.read(self.path))

    def listing(self):
        hidden = [path for path in self.path.rglob(".*") if path.name != ".lock"]
        return sorted(self.folder.iterdir()), len(hidden)


def number_of(found):
    number = int(found["a"][-1] - VERSIONS[0]["a"][-1])
    for key in ("a", ("n", "b"), "z"):
        assert torch.equal(found[key][-ROWS:], VERSIONS[number][key]), (
            f"{key} is of another version"
        )
    assert set(found[-ROWS:]["words"]) == {f"v{number}"}
    return number


@pytest.fixture(params=[*EVERY_WRITER, "redis"])
def place(request, tmp_path):
    if request.param == "redis":
        return Place(on_server(request.getfixturevalue("redis_address")), tmp_path)
    return Place(EVERY_WRITER[request.param], tmp_path)


def all_but(*names):
    return [name for name in EVERY_WRITER if name not in names]


# test_store_faults.py has a full server.
on_disk = pytest.mark.parametrize("place", EVERY_WRITER, indirect=True)


def start(job):
    """Run ``job`` in a fork, and return a function that waits for its exit status."""
    child = os.fork()
    if child:
        return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(120)
        job()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def write_watched(place, on_step):
    """Write version 1, and tell ``on_step`` before and after each call into the system."""

    def watch(frame, event, function):
        owner = getattr(function, "__self__", None) if event.startswith("c_") else None
        is_system = getattr(owner, "__name__", type(owner).__module__) in SYSTEM_CALLS
        if is_system and function.__name__ not in ("fspath", "stat", "lstat", "getpid"):
            on_step()

    threading.setprofile(watch)
    sys.setprofile(watch)
    place.write(1)
    sys.setprofile(None)


def test_killed_over_good_data(place, tmp_path_factory):
    tally = tmp_path_factory.mktemp("steps") / "count"

    def count_steps():
        steps = itertools.count()
        write_watched(place, steps.__next__)
        tally.write_text(str(next(steps)))

    assert start(count_steps)() == 0
    total, found = int(tally.read_text()), set()
    seeded = random.Random(0)
    # One moment in each stretch of the write, and its two ends.
    moments = [int((at + seeded.random()) * total / KILLS) for at in range(KILLS)]
    for moment in [0, *moments, total - 1]:
        place.write(0)
        assert place.listing() == place.names, "the draft of a killed writer is still there"
        steps = itertools.count()

        def die_in_time(steps=steps, moment=moment):
            if next(steps) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        status = start(lambda: write_watched(place, die_in_time))()
        assert status in (-signal.SIGKILL, 0)
        found.add((status, place.read()))
    assert (-signal.SIGKILL, 0) in found
    assert (0, 0) not in found
    assert 1 in {number for _, number in found}


@pytest.mark.parametrize("room", [0, 3000])
@on_disk
def test_disk_full(place, room):
    def write_without_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            # h5py reports a failed flush as a RuntimeError.
            kind = (OSError, RuntimeError) if place.writer.format == "h5" else OSError
            with pytest.raises(kind, match="File too large"):
                place.write(1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert start(write_without_room)() == 0
    assert place.read() == 0
    assert place.listing() == place.names


def write_often(place, numbers):
    for number in numbers:
        try:
            place.write(number)
        except BlockingIOError:
            # The other process has the file open for writing, and it is not taken from it.
            assert place.writer.format in ("h5", "zarr")


def test_second_writer(place):
    waits = [start(lambda n=number: write_often(place, [n] * 4)) for number in (1, 2)]
    assert [wait() for wait in waits] == [0, 0]
    assert place.read() in (1, 2)
    assert place.listing() == place.names


def test_concurrent_reader(place):
    done, finish = os.pipe()
    wait = start(lambda: write_often(place, [1, 2] * 3))
    os.close(finish)
    os.set_blocking(done, False)
    try:
        while True:
            try:
                assert place.read() in (0, 1, 2)
                if os.read(done, 1) == b"":
                    break
            except BlockingIOError:
                pass
            except FormatError as error:
                # Zarr reads each chunk on demand. It says that its version is gone, and mixes none.
                assert place.writer.format == "zarr", error
    finally:
        os.close(done)
        assert wait() == 0
    assert place.read() != 0


@pytest.mark.parametrize("entry", ["meta", "function"])
@pytest.mark.parametrize("place", [*all_but(*FROM_DISK), "redis"], indirect=True)
def test_refused_input(place, entry):
    bad = torch.empty(ROWS, device="meta") if entry == "meta" else lambda: None
    with pytest.raises((TypeError, ValueError, RuntimeError), match="zz"):
        place.writer.write(VERSIONS[1].copy().set("zz", bad), place.path)
    assert place.read() == 0
    assert place.listing() == place.names


@pytest.mark.parametrize("place", FROM_DISK, indirect=True)
def test_damaged_source(place):
    source = Path(place.sources[1])
    os.truncate(source / "z.memmap" if source.is_dir() else source, 1000)
    with pytest.raises(FormatError):
        place.write(1)
    assert place.read() == 0
    assert place.listing() == place.names


@on_disk
def test_a_replacement_stays_private(place):
    mode = 0o700 if place.path.is_dir() else 0o600
    place.path.chmod(mode)
    place.write(1)
    assert (place.read(), stat.S_IMODE(place.path.stat().st_mode)) == (1, mode)


def test_what_was_read_keeps_its_values(place):
    held = place.writer.read(place.path)
    place.write(1)
    assert number_of(held[:ROWS]) == 0


@pytest.mark.parametrize("place", all_but("write_stream"), indirect=True)
def test_a_url_never_becomes_a_local_folder(place, monkeypatch):
    monkeypatch.chdir(place.folder)
    with pytest.raises(ValueError, match="URL"):
        place.writer.write(place.sources[1], f"memory://bucket/data{place.writer.suffix}")
    assert place.listing() == place.names

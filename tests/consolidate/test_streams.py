"""A stream gives every whole message, and then names the one that is not."""

import gzip
import io
import os
import socket
import struct
import threading
import tracemalloc
import weakref
import zlib

import pytest
import torch

import tensordict_consolidate as stored
from support.blocks import CONTAINERS, Pair, grid, plain
from tensordict import NonTensorData, TensorDict, read_stream, write_stream


def stream_of(tds):
    file, ends = io.BytesIO(), []
    for td in tds:
        write_stream(file, td)
        ends.append(file.tell())
    return file.getvalue(), ends


def steps(count):
    return [TensorDict(step=torch.tensor(at), note=f"n{at}") for at in range(count)]


def until_error(content):
    found = []
    try:
        found.extend(plain(td) for td in read_stream(io.BytesIO(content)))
    except ValueError as error:
        return found, error
    return found, None


class Dribble(io.RawIOBase):
    def __init__(self):
        self.file = io.BytesIO()

    def read(self, count):
        return self.file.read(min(count, 7))

    def write(self, data):
        return self.file.write(data[:5])


def test_every_container_goes_through_short_reads_and_writes():
    tds = [*(make() for make in CONTAINERS.values()), Pair(x=grid(2), label="a", batch_size=[2])]
    file = Dribble()
    for td in tds:
        write_stream(file, td)
    file.file.seek(0)
    assert list(map(plain, read_stream(file))) == list(map(plain, tds))


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_message_arrives_before_the_next_is_sent(kind):
    ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    large = TensorDict(x=grid(300_000))
    with open(ends[0], "rb", buffering=0) as source, open(ends[1], "wb") as sink:
        messages = read_stream(source)
        for td in (large, *steps(2)):
            writer = threading.Thread(target=write_stream, args=(sink, td))
            writer.start()
            assert (next(messages).exclude("note") == td.exclude("note")).all()
            writer.join()
        sink.close()
        assert list(messages) == []


def test_a_stream_cut_anywhere_gives_its_whole_messages():
    content, ends = stream_of(steps(2))
    for length in range(len(content) + 1):
        found, error = until_error(content[:length])
        assert found == list(map(plain, steps(sum(end <= length for end in ends))))
        assert (error is None) == (length in (0, *ends))
    assert f"at byte {ends[0]} " in str(until_error(content[:-1])[1])


def test_a_change_of_any_byte_is_refused_after_the_messages_before_it():
    content, ends = stream_of(steps(3))
    for at in range(ends[0], ends[1]):
        changed = bytearray(content)
        changed[at] ^= 1
        found, error = until_error(changed)
        assert (found, isinstance(error, stored.FormatError)) == ([plain(steps(1)[0])], True)


@pytest.mark.parametrize(("length", "error"), [(2**40, "max_bytes"), (2**31, "ends after 3 of")])
def test_a_length_takes_no_memory_before_its_bytes_come(length, error):
    fields = struct.pack("<8sQI", b"\x89TDMSG\r\n", length, 0)
    tracemalloc.start()
    found = until_error(fields + struct.pack("<I", zlib.crc32(fields)) + b"abc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert error in str(found[1])
    assert peak < 1 << 22


def test_what_is_refused_writes_nothing():
    file = io.BytesIO()
    with pytest.raises(stored.UnstorableError, match="max_bytes is 100"):
        write_stream(file, steps(1)[0], max_bytes=100)
    with pytest.raises(stored.UnstorableError, match="'guard'"):
        write_stream(file, TensorDict(guard=NonTensorData(threading.Lock())))
    with pytest.raises(TypeError, match="a file and a tensordict"):
        write_stream(steps(1)[0], file)
    assert not file.getvalue()


def test_the_reader_holds_no_message_that_it_has_given():
    messages = read_stream(io.BytesIO(stream_of(steps(2))[0]))
    first = weakref.ref(next(messages))
    assert first() is None


@pytest.mark.parametrize("file", ["steps.log", b"bytes", io.StringIO("text")])
def test_what_is_no_binary_file_is_named(file):
    with pytest.raises(TypeError, match="write_stream takes a binary file"):
        write_stream(file, steps(1)[0])
    with pytest.raises(TypeError, match="read_stream takes a binary file"):
        next(read_stream(file))


def test_a_compressed_log_that_was_never_closed_gives_its_messages():
    file = io.BytesIO()
    with gzip.open(file, "wb") as log:
        for td in steps(2):
            write_stream(log, td)
        messages = read_stream(gzip.GzipFile(fileobj=io.BytesIO(file.getvalue())))
    assert [next(messages)["note"] for _ in range(2)] == ["n0", "n1"]
    with pytest.raises(stored.TruncatedError, match=f"at byte {stream_of(steps(2))[1][-1]} "):
        next(messages)


def test_writing_holds_a_message_once(tmp_path):
    td = TensorDict(x=torch.ones(1 << 20))
    with open(tmp_path / "log", "wb") as file:
        tracemalloc.start()
        write_stream(file, td)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1.2 * td["x"].nbytes

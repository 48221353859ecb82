"""HDF5, safetensors and table files that are read through fsspec, by byte ranges."""

import http.server
import pickle
import re
import threading

import pytest
import torch

from support.disk import content, rows
from tensordict import NonTensorStack, TensorDict, from_h5, from_safetensors, to_safetensors
from tensordict_consolidate import FormatError
from tensordict_consolidate.cli import main

fsspec = pytest.importorskip("fsspec")
h5py = pytest.importorskip("h5py")


class Ranges(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted is None:
            return super().send_head()
        with open(self.translate_path(self.path), "rb") as file:
            file.seek(start := int(wanted[1]))
            data = file.read(int(wanted[2]) + 1 - start)
        self.server.sent += len(data)
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    """Serves ``tmp_path`` at ``server.url``, and counts the bytes of ranges in ``server.sent``."""
    pytest.importorskip("aiohttp")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), lambda *arguments: Ranges(*arguments, directory=tmp_path)
    ) as server:
        server.url, server.sent = f"http://127.0.0.1:{server.server_port}", 0
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["memory", "http"])
def url_of(request, tmp_path):
    """Gives the URL of a file in ``tmp_path``."""
    if request.param == "http":
        yield lambda name: f"{request.getfixturevalue('server').url}/{name}"
        return

    def upload(name):
        fsspec.filesystem("memory").put_file(tmp_path / name, f"/{tmp_path.name}/{name}")
        return f"memory://{tmp_path.name}/{name}"

    yield upload
    fsspec.filesystem("memory").rm(f"/{tmp_path.name}", recursive=True)


def test_both_formats_open(url_of, tmp_path):
    td = rows().set("s", NonTensorStack(*"abcd"))
    td.to_h5(tmp_path / "a.h5", checksum=True, compression="gzip").close()
    to_safetensors(td, tmp_path / "a.safetensors")
    assert content(from_safetensors(url_of("a.safetensors"))) == content(td)
    with from_h5(url := url_of("a.h5"), verify=True) as stored:
        assert content(stored) == content(pickle.loads(pickle.dumps(stored))) == content(td)
        with pytest.raises(PermissionError, match="read-only"):
            stored["a"] = torch.ones(4)
    assert main(["verify", url]) == main(["diff", url, url_of("a.safetensors")]) == 0


def test_only_the_wanted_bytes_travel(server, tmp_path):
    td = TensorDict(x=torch.rand(4000, 256), batch_size=[4000])
    td.to_h5(tmp_path / "a.h5").close()
    to_safetensors(td, tmp_path / "a.safetensors")
    with from_h5(f"{server.url}/a.h5") as stored:
        assert stored[[3000, 7]]["x"].equal(td["x"][[3000, 7]])
    assert from_safetensors(f"{server.url}/a.safetensors", device="meta")["x"].shape == (4000, 256)
    assert 0 < server.sent < td["x"].nbytes / 20


def test_a_file_that_is_replaced_is_not_mixed_with_the_old_one(url_of, tmp_path):
    rows(10_000).to_h5(tmp_path / "a.h5").close()
    with from_h5(url_of("a.h5")) as stored:
        rows(20_000, start=5).to_h5(tmp_path / "a.h5").close()
        url_of("a.h5")
        with pytest.raises(FormatError, match="replaced"):
            stored["n", "b"]


def test_data_in_other_files_is_not_looked_for(url_of, tmp_path):
    (tmp_path / "raw").write_bytes(b"12")
    with h5py.File(tmp_path / "a.h5", "w") as raw:
        raw["x"], raw["linked"] = [1, 2], h5py.ExternalLink(tmp_path / "other.h5", "/x")
        raw.create_dataset("apart", (2,), "u1", external=[(tmp_path / "raw", 0, 2)])
    with from_h5(url_of("a.h5")) as stored:
        assert stored["x"].tolist() == [1, 2]
        for key in ("linked", "apart"):
            with pytest.raises(FormatError, match=f"'{key}'.*(another|external) file"):
                stored[key]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "csv", "json"])
def test_tables_open(url_of, tmp_path, kind):
    td = TensorDict(x=torch.arange(3), s=NonTensorStack(*"abc"), batch_size=[3])
    td.consolidate(block := str(tmp_path / "a.td"))
    assert main(["convert", block, str(tmp_path / f"a.{kind}")]) == 0
    assert main(["verify", url := url_of(f"a.{kind}")]) == main(["diff", block, url]) == 0
    if kind != "arrow":
        assert content(getattr(TensorDict, f"from_{kind}")(url)) == content(td)


def test_only_the_wanted_columns_travel(server, tmp_path):
    td = TensorDict(x=torch.rand(4000, 256), y=torch.arange(4000), batch_size=[4000])
    td.to_parquet(tmp_path / "a.parquet")
    assert TensorDict.from_parquet(f"{server.url}/a.parquet", columns=["y"])["y"].equal(td["y"])
    assert 0 < server.sent < td["x"].nbytes / 20

"""A private redis-server on a free loopback port, and the fixtures that lend it."""

import importlib.util
import os
import shutil
import socket
import subprocess
import time

import pytest

ADVICE = (
    "these tests need a Redis server and its client: `apt-get install redis-server` "
    "(or `brew install redis`), and `pip install redis`"
)


def require_redis():
    """Skip where Redis is missing. In CI, which installs it, fail."""
    if shutil.which("redis-server") and importlib.util.find_spec("redis"):
        return
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(ADVICE)
    pytest.skip(ADVICE)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RedisServer:
    """A server that saves nothing unless told to. It can be stopped and started again.

    `address` holds the connection keywords of a store. `sentinel` is the settings file of one.
    """

    def __init__(self, folder, *options, sentinel=None):
        self.folder, self.options, self.sentinel = folder, options, sentinel
        self.address = {"host": "127.0.0.1", "port": free_port()}
        self.process = None

    def start(self):
        log = self.folder / "redis.log"
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.address["port"])]
        ready = "sentinel id is" if self.sentinel else "ready to accept"
        if self.sentinel:
            command[1:1] = [self.sentinel, "--sentinel"]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--save", "", *self.options], cwd=self.folder, stdout=output
            )
        deadline = time.monotonic() + 30
        while ready not in log.read_text().lower():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.01)
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()


@pytest.fixture(scope="session")
def redis_address(tmp_path_factory):
    """The connection keywords of a server that all tests share."""
    require_redis()
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server.address


@pytest.fixture
def own_redis(tmp_path):
    """Starts a server for one test, with the given command-line options."""
    require_redis()
    servers = []

    def start(*options):
        servers.append(RedisServer(tmp_path, *options).start())
        return servers[-1]

    yield start
    for server in servers:
        server.stop()

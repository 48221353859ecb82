"""The link to a server: commands go in, replies or one of two errors come out.

- A command is never sent twice, so a failure takes one timeout to show, not several.
- No text of the client library reaches the caller before the password was taken out of it.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

from tensordict_consolidate.common.extras import extra

Command: TypeAlias = tuple[Any, ...]

TIMEOUT_SECONDS = 5.0
MEBIBYTE = 1 << 20
# The server is silent while it allocates or copies, so each such amount earns one more second.
_BYTES_PER_EXTRA_SECOND = 32 * MEBIBYTE
# The default of the server's proto-max-bulk-len, which cannot be set below one mebibyte.
_USUAL_VALUE_LIMIT = 512 * MEBIBYTE
_UNSET = (("host", "localhost"), ("port", 6379), ("db", 0), ("unix_socket_path", None))
_PORTABLE_OPTIONS = (
    "host", "port", "db", "username", "password", "socket_timeout", "socket_connect_timeout",
    "credential_provider", "redis_connect_func", "client_name", "protocol",
)  # fmt: skip
# A server repeats the arguments of a command that it does not know, AUTH's too, and some versions
# of the client show a password in the repr of a connection.
_REVEALING = re.compile(r"(, with args beginning| *:? *<redis\.).*", re.DOTALL)


class StoreError(RuntimeError):
    """The server refused a command, or what it holds is not a valid store."""


class StoreUnavailableError(StoreError, ConnectionError):
    """The server cannot be reached, or did not answer in time. The handle stays usable."""


class Server:
    """A client of one server. A copy made by pickle or fork opens connections of its own.

    Args:
        options: The keywords of ``redis.Redis``.
        client: A client to use instead. It stays the caller's to close.
    """

    def __init__(self, options: dict[str, Any], client: Any = None) -> None:
        self._redis = extra("redis")
        if client is None and "connection_pool" in options:
            client = self._redis.Redis(connection_pool=options.pop("connection_pool"))
        if client is not None:
            given, options = options, _options_of(client)
            if idle := [k for k, v in given.items() if (k, v) not in (*_UNSET, *options.items())]:
                raise TypeError(f"With a client or a pool, set {idle} on that instead.")
        elif options.get("unix_socket_path") is not None:
            options = options | {"unix_socket_path": str(options["unix_socket_path"])}
        _check(options)
        self._options = options
        # An asyncio client serves as an address only, since every call here blocks.
        self._borrowed = client is not None and not inspect.iscoroutinefunction(
            client.execute_command
        )
        if not self._borrowed:
            self._check_has_address("An asyncio client gives a store only its address")
        self._client = client if self._borrowed else self._connect(self._timeout(0))
        self._value_limit: int | None = None
        self._closed = False

    def __reduce__(self) -> tuple[Any, ...]:
        self._check_has_address("A pickled store holds the address of its server")
        return Server, (self._options,)

    def _check_has_address(self, why: str) -> None:
        if "service" in self._options:
            raise TypeError(
                f"{why}, and {self} has no fixed one. In each process, pass a redis.Redis of its "
                "own to from_store(td_id=..., client=...)."
            )

    def __str__(self) -> str:
        options = self._options
        place = options.get("service") or options.get("unix_socket_path")
        place = place or f"{options.get('host', 'localhost')}:{options.get('port', 6379)}"
        return f"{place} (db {options.get('db', 0)})"

    def run(
        self, commands: Sequence[Command], *, atomic: bool = True, nbytes: int = 0
    ) -> list[Any]:
        """Send commands in one round trip and return their replies.

        Without ``atomic``, only a failure of the last command raises. Those of the others are
        among the replies. ``nbytes`` is how much data the server has to move or allocate.
        """
        if self._closed:
            raise StoreError("This store was closed. Open it again with from_store().")
        errors = self._redis.exceptions
        failure: StoreError
        seconds = self._timeout(nbytes)
        try:
            if seconds == self._timeout(0):
                return _send(self._client, commands, atomic)
            with self._connect(seconds) as patient:
                return _send(patient, commands, atomic)
        except errors.AuthenticationError:
            failure = StoreError(f"The server at {self} needs another username or password.")
        except errors.TimeoutError:
            failure = StoreUnavailableError(
                f"The server at {self} did not answer within {seconds} s (socket_timeout). "
                "A write that was under way is applied whole or not at all."
            )
        except (errors.ConnectionError, OSError) as error:
            failure = StoreUnavailableError(
                f"Cannot reach the server at {self}: {self.explain(error)}"
            )
        except errors.RedisError as error:
            failure = StoreError(f"The server at {self} refused: {self.explain(error)}")
        # Raised out here, so that it does not keep the original as its context.
        raise failure

    def explain(self, error: Exception | str) -> str:
        """Return the text of an error of the client, fit to be shown."""
        password = self._options.get("password") or ""
        if isinstance(password, bytes):
            password = password.decode(errors="replace")
        text = _REVEALING.sub("", str(error).rpartition("caused error: ")[2])
        return (text.replace(password, "***") if password else text)[:300]

    def longest_value(self, wanted: int) -> int:
        """Return ``wanted``, or the whole mebibytes that one value can hold if that is less."""
        if wanted <= MEBIBYTE:
            return wanted
        if self._value_limit is None:
            # Hosted servers often refuse CONFIG.
            query = ("CONFIG GET", "proto-max-bulk-len")
            reply = self.run([query, ("PING",)], atomic=False)[0]
            known = isinstance(reply, dict) and reply
            limit = int(*reply.values()) if known else _USUAL_VALUE_LIMIT
            self._value_limit = min(max(limit // MEBIBYTE, 1) * MEBIBYTE, _USUAL_VALUE_LIMIT)
        return min(wanted, self._value_limit)

    def close(self) -> None:
        """Close the connections, and refuse commands from now on."""
        self._closed = True
        if not self._borrowed:
            self._client.close()

    def _timeout(self, nbytes: int) -> float | None:
        seconds: float | None = self._options.get("socket_timeout", TIMEOUT_SECONDS)
        if seconds is None or self._borrowed:
            return seconds
        return seconds + nbytes // _BYTES_PER_EXTRA_SECOND

    def _connect(self, timeout: float | None) -> Any:
        defaults = {
            "socket_connect_timeout": self._timeout(0),
            "retry": self._redis.retry.Retry(self._redis.backoff.NoBackoff(), 0),
        }
        return self._redis.Redis(**(defaults | self._options | {"socket_timeout": timeout}))


def _send(client: Any, commands: Sequence[Command], atomic: bool) -> list[Any]:
    if len(commands) == 1:
        return [client.execute_command(*commands[0])]
    pipeline = client.pipeline(transaction=atomic)
    for command in commands:
        pipeline.execute_command(*command)
    replies: list[Any] = pipeline.execute(raise_on_error=atomic)
    if isinstance(replies[-1], Exception):
        raise replies[-1]
    return replies


def _options_of(client: Any) -> dict[str, Any]:
    """Return the keywords that open another client of the same server."""
    pool = getattr(client, "connection_pool", None)
    if pool is None:
        raise TypeError(f"client must be a redis.Redis, got {type(client).__name__}.")
    given = pool.connection_kwargs
    options = {
        name: value
        for name, value in given.items()
        if value is not None and (name in _PORTABLE_OPTIONS or name.startswith("ssl_"))
    }
    if "path" in given:
        options["unix_socket_path"] = given["path"]
    elif "host" not in given and not pool.connection_class.__module__.endswith(".connection"):
        # It asks where to connect each time, as that of a Sentinel does.
        options["service"] = f"the service {getattr(pool, 'service_name', type(pool).__name__)!r}"
    if "SSL" in pool.connection_class.__name__:
        options["ssl"] = True
    return options | {"decode_responses": given.get("decode_responses", False)}


def _check(options: dict[str, Any]) -> None:
    if options.get("decode_responses"):
        raise ValueError("A store holds raw bytes, so its client needs decode_responses=False.")
    host, socket = str(options.get("host")), str(options.get("unix_socket_path"))
    if "@" in host or "/" in host or "://" in socket:
        raise ValueError(
            "host and unix_socket_path take no URL. For a URL, pass client=redis.from_url(url)."
        )

"""A tensordict in an SQLite table, written from "Add a backend" in CONTRIBUTING.md."""

import pickle
import sqlite3

from torch import Size, Tensor

from tensordict_core.backend import Remote, Stub, is_branch


class SqliteTensorDict(Remote):
    """A row of the table is a leaf or, without a stub, a level. The root is row 1."""

    def __init__(self, batch_size):
        self._start_below(None)
        self._database, self._row = sqlite3.connect(":memory:", check_same_thread=False), 1
        self._query("CREATE TABLE entries (parent, key, stub, value, UNIQUE (parent, key))")
        self._insert(None, None, None, (Size(batch_size), None))

    def _query(self, text, *values):
        return self._database.execute(text, values)

    def _insert(self, parent, key, stub, value):
        values = parent, key, stub and pickle.dumps(stub), pickle.dumps(value)
        return self._query("REPLACE INTO entries VALUES (?, ?, ?, ?)", *values).lastrowid

    def _load(self, row):
        (value,) = self._query("SELECT value FROM entries WHERE rowid = ?", row).fetchone()
        return pickle.loads(value)

    def _store(self, row, value):
        self._query("UPDATE entries SET value = ? WHERE rowid = ?", pickle.dumps(value), row)

    def _find(self, key):
        text = "SELECT rowid, stub FROM entries WHERE parent = ? AND key = ?"
        return self._query(text, self._row, key).fetchone()

    def _level(self, row):
        level = object.__new__(SqliteTensorDict)
        level._start_below(self)
        level._database, level._row = self._database, row
        return level

    _batch_size = property(lambda self: self._load(self._row)[0])
    _names = property(lambda self: self._load(self._row)[1])

    def _reshape_batch(self, size):
        self._store(self._row, (size, None))

    def _rename_dims(self, names):
        self._store(self._row, (self._batch_size, names))

    def _keys(self):
        text = "SELECT key FROM entries WHERE parent = ? ORDER BY rowid"
        return [key for (key,) in self._query(text, self._row)]

    def _get(self, key):
        if (found := self._find(key)) is None:
            return None
        return self._load(found[0]) if found[1] else self._level(found[0])

    def _describe(self, key):
        found = self._find(key)
        return pickle.loads(found[1]) if found and found[1] else self._get(key)

    def _put(self, key, value):
        if isinstance(value, Tensor):
            stub = Stub(Tensor, value.shape, value.dtype, value.device)
            self._insert(self._row, key, stub, value.detach().clone())
            return
        if not is_branch(value):
            self._insert(self._row, key, Stub(type(value), value.batch_size, None, None), value)
            return
        value = value.to_tensordict()  # It may be a handle on what it replaces.
        level = self._level(self._insert(self._row, key, None, (value.batch_size, value._names)))
        for name in value.keys():
            level._put(name, value.get(name))

    def _drop(self, key):
        self._query("UPDATE entries SET parent = NULL WHERE rowid = ?", self._find(key)[0])

    def _put_at(self, key, index, value):
        leaf = self._get(key)
        leaf[index.items] = value
        self._store(self._find(key)[0], leaf)

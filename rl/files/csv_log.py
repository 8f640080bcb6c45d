"""Appends to a CSV log, and continues one that a crash has cut, or that people have sorted, shortened or saved."""

import contextlib
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO, TypedDict

import numpy as np

from rl.common.validation import require
from rl.files.atomic import FileHeld, atomic_file, back_up
from rl.files.tables import MORE_COLUMNS, Row, Table, as_bytes, plain_head, plain_line
from rl.files.text import PathLike, read_bytes

MOST_WAITING_ROWS = 256


class Mark(TypedDict):
    """A log's state, by which its first `size` bytes can be known again without parsing them."""

    size: int
    crc: int
    comment: str | None
    columns: list[str]


def begins_as_marked(path: Path, mark: Mark) -> bool:
    crc, left = 0, mark["size"]
    with contextlib.suppress(OSError), path.open("rb") as file:
        while chunk := file.read(min(left, 2**20)):
            crc, left = zlib.crc32(chunk, crc), left - len(chunk)
    return (left, crc) == (0, mark["crc"])


class CsvLog:
    """A CSV file that grows by rows, and by columns when a row has a new key. `comment` goes above the header.

    The columns `order` rise from row to row, unless they `may_fall`. An existing file is continued, and cut back to
    an earlier state if given that state's `rows` as `keep`, and its `latest` as `until`. One that another program
    saved is put back into plain form and order, and the original is kept beside it as `NAME.bak`. With that state's
    `mark` too, a file that nobody has changed is cut without being parsed.
    """

    _columns: list[str]
    _file: BinaryIO
    _size: int
    _crc: int
    _written_rows: int
    _has_second_header: bool

    def __init__(
        self,
        path: PathLike,
        *,
        columns: Sequence[str] = (),
        comment: str | None = None,
        order: Sequence[str] = (),
        may_fall: bool = False,
        keep: int | None = None,
        until: Sequence[float] = (),
        mark: Mark | None = None,
    ) -> None:
        require(keep is None or keep >= 0, f"keep is a number of rows, so it must be 0 or more, not {keep}")
        require(not re.search("[\r\n]", comment or ""), f"the comment of {path} must be one line")
        self.path, self._comment, self._order, self._may_fall = Path(path).absolute(), comment, order, may_fall
        self.latest = list(until)
        """The `order` cells of the latest row that was ever in it."""
        self._waiting: list[dict[str, str]] = []
        self._first_columns = list(columns)
        if not (keep and mark and self._cut_to(mark, keep)):
            self._open(self._first_columns, keep, until)
        self._folder = self.path.parent.stat()

    @property
    def rows(self) -> int:
        return self._written_rows + len(self._waiting)

    @property
    def mark(self) -> Mark | None:
        """Of the rows that have been flushed."""
        mark = Mark(size=self._size, crc=self._crc, comment=self._comment, columns=list(self._columns))
        return None if self._has_second_header else mark

    def append(self, row: Mapping[str, Any]) -> None:
        require(all(isinstance(name, str) and name for name in row), f"columns need text as names, not {list(row)}")
        cells = {name: _text(value) for name, value in row.items()}
        if any(cells.values()):  # readers skip blank rows, so counting one would shift `keep`
            self._waiting.append(cells)
            self.latest = max(self.latest, [float(cells[name]) for name in self._order])
        if len(self._waiting) >= MOST_WAITING_ROWS:
            self.flush()

    def flush(self) -> None:
        """Hand every row to the operating system, where it outlives this process."""
        if not self._waiting:
            return
        columns = list(dict.fromkeys([*self._columns, *(name for row in self._waiting for name in row)]))
        if self._is_in_place() and (columns != self._columns or self._was_changed()):
            self._reopen(columns)
        if not {*columns} <= {*self._columns}:  # the file can't be replaced now, which must not end the run
            self._columns, self._has_second_header = columns, True
            self._write(f"{MORE_COLUMNS},{plain_line(columns)}")
        lines = [plain_line(row.get(name, "") for name in self._columns) for row in self._waiting]
        self._write("".join(lines))
        self._written_rows, self._waiting = self.rows, []

    def close(self) -> None:
        try:
            self.flush()
            if self._has_second_header and self._is_in_place() and not self._file.closed:
                self._reopen(self._columns)
        finally:
            self._file.close()

    def _write(self, text: str) -> None:
        self._size += self._file.write(data := as_bytes(text))
        self._crc = zlib.crc32(data, self._crc)
        self._file.flush()

    def _is_in_place(self) -> bool:
        """Another folder may have taken the name of one that was moved."""
        return self.path.parent.exists() and os.path.samestat(self.path.parent.stat(), self._folder)

    def _was_changed(self) -> bool:
        """By an editor or another writer, after which our rows would go to a file that is gone, or in another form."""
        own = os.fstat(self._file.fileno())
        return not (self.path.exists() and os.path.samestat(self.path.stat(), own) and own.st_size == self._size)

    def _reopen(self, columns: list[str]) -> None:
        was_changed = self._was_changed()
        self._file.close()  # Windows can't replace an open file
        try:
            self._open(columns)
        except FileHeld:
            if was_changed:
                raise
            self._file = self.path.open("ab")

    def _cut_to(self, mark: Mark, rows: int) -> bool:
        fits = mark["comment"] == self._comment and {*self._first_columns} <= {*mark["columns"]}
        if not (fits and begins_as_marked(self.path, mark)):
            return False
        try:
            os.truncate(self.path, mark["size"])
        except PermissionError:  # `_open` waits for whatever holds the file, or says so
            return False
        self._file, self._columns, self._has_second_header = self.path.open("ab"), list(mark["columns"]), False
        self._size, self._crc, self._written_rows = mark["size"], mark["crc"], rows
        return True

    def _open(self, columns: list[str], keep: int | None = None, until: Sequence[float] = ()) -> None:
        """Put the file into plain form with these columns too, and open it for appending."""
        comment, is_users = self._comment, False
        rows: list[Row] = []
        if self.path.exists():
            old = Table(self.path, expect=next(iter(self._first_columns), None))
            rows, is_users = self._kept_rows(old, keep, until)
            # Else the header may be cut, or is that of rows that are taken back.
            if rows or (keep is None and (old.resaved or not old.ends_mid_line)):
                columns = old.columns + columns
            comment = old.comment if comment is None else comment
            is_users |= bool(old.columns) and (old.resaved or old.comment not in (None, comment))
        columns = list(dict.fromkeys(columns))
        body = "".join(plain_line(cells + [""] * (len(columns) - len(cells))) for _, cells in rows)
        data = as_bytes(plain_head(comment, columns) + body)
        if not self.path.exists() or read_bytes(self.path) != data:
            with atomic_file(self.path) as partial:
                partial.write_bytes(data)
                if is_users:
                    back_up(self.path)
        self._file = self.path.open("ab")
        self._columns, self._has_second_header = columns, False
        self._size, self._crc, self._written_rows = len(data), zlib.crc32(data), len(rows)

    def _kept_rows(self, table: Table, keep: int | None, until: Sequence[float]) -> tuple[list[Row], bool]:
        """And whether more is undone than a cut back to `keep`."""
        order = [*self._order[:1], *(name for name in self._order[1:] if name in table.columns)] if table.rows else []
        places, found = [table.index_of(name) for name in order], list(table.rows)
        # We end every row, so an unended one may have lost digits. One that `keep` counts was whole, and so is
        # one that is in its place in the order.
        doubtful = found[-1] if table.has_unended_row else None
        if order and not (found[-1][1][places[0]] and any(found[-1][1][1:])):  # cut, and ended by an editor since
            table.rows.pop()
        if order and not self._may_fall:
            table.sort_by(*order)
        sides = {line: _side([cells[place] for place in places], until) for line, cells in table.rows}
        rows = [row for row in table.rows if sides[row[0]] <= 0]
        if doubtful and doubtful in rows:
            others = [row for row in rows if row is not doubtful]
            looks_cut = not table.resaved and others == found[:-1] and not (order and rows == found)
            rows = others if (looks_cut if keep is None else len(rows) > keep) else rows
        if keep and len(until) == len(self._order) > 0:  # the count only settles ties: rows may have been put back
            keep = max(keep, 1 + sum(sides[line] < 0 for line, _ in rows))
        rows = rows[:keep]
        self.latest = max([self.latest, *([float(cells[place] or 0) for place in places] for _, cells in rows)])
        return rows, table.rows != found or (table.ends_mid_line and bool(table.columns) and len(rows) != keep)


def _side(cells: Sequence[str], until: Sequence[float]) -> int:
    """-1 before it, 1 after it, or 0. A spreadsheet rounds, so a cell is taken for any number that rounds to it."""
    for cell, limit in zip(cells, until, strict=False):
        if cell and abs(float(cell) - limit) > 0.501 * 10.0 ** min(int(Decimal(cell).as_tuple().exponent), 0):
            return 1 if float(cell) > limit else -1
    return 0


def _text(value: Any) -> str:
    if hasattr(value, "tolist") and not isinstance(value, np.floating):
        value = value.tolist()
    if value is None or (isinstance(value, float | np.floating) and value != value):
        return ""
    text = str(int(value) if isinstance(value, bool) else value)[:100_000]  # csv's limit
    return re.sub("[\0\ud800-\udc7f\udd00-\udfff]", "\ufffd", text)

"""Appends to CSV logs, and reads them back after a crash has cut them or a spreadsheet has saved them."""

import csv
import io
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl.common.validation import require
from rl.errors import UsageError
from rl.files.atomic import atomic_file, back_up
from rl.files.text import PathLike, decode, read_bytes

NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.I)
_DECIMAL = re.compile(r"[-+]?(?:(?P<thousands>[1-9]\d{0,2}(?=.\d{3}$))|\d*)(?P<mark>[.,])\d+(?:e[-+]?\d+)?", re.I)
_CUT_CHARACTER = re.compile(rb"(?:[\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")
_NEEDS_ESCAPE = re.compile(r"[-+=@#'\s]|.*\s\Z", re.S)  # a formula, a comment, the escape, or space that is trimmed


class Table:
    """A CSV file's `comment`, `columns`, and `rows` with their line numbers. Titles may precede the column `expect`."""

    def __init__(self, path: PathLike, *, expect: str | None = None) -> None:
        self.path, data = path, read_bytes(path)
        whole = data if b"\r\n" in data[:1000] else _CUT_CHARACTER.sub(b"", data)  # a crash cuts only our own files
        lines = io.StringIO(decode(whole, path), newline="").readlines() or [""]
        filled = [n for n, line in enumerate(lines[:50]) if not re.match(r'"?#|sep=.\s*$|[\s,;]*$', line)]
        named = [n for n in filled if expect in re.split(r'\s*[,;\t"\r\n]\s*', lines[n].lower())]
        start = (named or filled or [len(lines)])[0]
        delimiter = max(",;\t", key=re.sub(r'"[^"]*"?', "", "".join(lines[start : start + 1])).count)
        comment = next((line for line in lines[:start] if re.match('"?#', line)), "")
        parts = next(csv.reader([comment], delimiter=delimiter)) if comment.startswith('"') else [comment]
        self.comment = ",".join(parts)[1:].rstrip(",;\t\r\n") or None  # a spreadsheet splits, quotes and pads it
        self.header_line, self.ends_mid_line = start + 1, not lines[-1].endswith(("\n", "\r"))
        self._parse(lines[start:], delimiter)
        head = _head(self.comment, self.columns).encode()
        self.resaved = not (data.startswith(head) or head.startswith(data))
        if self.resaved:
            self._use_decimal_points(usual_marks=set() if delimiter == ";" else {"."})

    def _parse(self, lines: list[str], delimiter: str) -> None:
        # The extra line comes back as a record of its own, unless a quote was left open.
        reader = csv.reader([*lines, "\0"], delimiter=delimiter, skipinitialspace=True)
        records, line = [], self.header_line
        try:
            for cells in reader:
                records.append((line, [_unescape(cell) for cell in cells]))
                line = self.header_line + reader.line_num
        except csv.Error as error:
            raise UsageError(f"{self.path}, line {line}: {error}; correct its quotes or delete it") from error
        line, rest = records.pop()
        hides_rows = re.search(f"\n.*{delimiter}.*\n", rest[-1])
        require(not hides_rows, f"{self.path}, line {line}: a quote is never closed; close it or delete the row")
        names = records.pop(0)[1] if records else []
        width = max((n for n, name in enumerate(names, 1) if name), default=0)
        self.columns = [name or f"column {n}" for n, name in enumerate(names[:width], 1)]
        require(len({*self.columns}) == width, f"{self.path}, line {self.header_line}: two columns have one name")
        self.has_unended_row = self.ends_mid_line and rest == ["\0"] and bool(records) and any(records[-1][1])
        if self.has_unended_row and len(records[-1][1]) < width:
            records.pop()
            self.has_unended_row = False
        for line, cells in records:
            require(not any(cells[width:]), f"{self.path}, line {line}: more cells than the header's {width}")
        self.rows = [(line, (cells + [""] * width)[:width]) for line, cells in records if any(cells)]

    def _use_decimal_points(self, usual_marks: set[str]) -> None:
        """A mark before three digits may group thousands, unless the file's other numbers show that it doesn't."""
        found = [(line, row, n, m) for line, row in self.rows for n, m in enumerate(map(_DECIMAL.fullmatch, row)) if m]
        marks = {match["mark"] for *_, match in found if not match["thousands"]} or usual_marks
        for line, row, n, match in found:
            row[n] = match[0].replace(",", ".")
            if match["thousands"] and marks != {match["mark"]}:
                raise UsageError(
                    f"{self.path}, line {line}: {match[0]!r} could be {row[n].replace('.', '')} or {row[n]}; "
                    "save the file with commas between cells, decimal points and no thousands separators"
                )


class CsvLog:
    """A CSV file that grows by rows, and by columns when a row has a new key. `comment` goes above the header.

    An existing file is continued, after its first `keep` rows if that is given. One that another program
    saved is put back into plain form, and the original is kept beside it as `NAME.bak`.
    """

    def __init__(
        self, path: PathLike, *, columns: Sequence[str] = (), comment: str | None = None, keep: int | None = None
    ) -> None:
        require(keep is None or keep >= 0, f"keep is a number of rows, so it must be 0 or more, not {keep}")
        require(not re.search("[\r\n]", comment or ""), f"the comment of {path} must be one line")
        self.path, self._comment = Path(path), comment
        self.rows = self._flushed_rows = 0
        self._open(list(columns), keep, expect=next(iter(columns), None))

    def append(self, row: Mapping[str, object]) -> None:
        if not row.keys() <= self._columns.keys():
            self._file.close()  # Windows can't replace an open file
            self._open([*self._columns, *row])
        line = _line(map(row.get, self._columns))
        if line.strip(",\n"):  # readers skip blank rows, so counting one would shift `keep`
            self._file.write(line)
            self.rows += 1

    def flush(self) -> None:
        """Hand every row to the operating system, where it outlives this process."""
        self._file.flush()
        if os.fstat(self._file.fileno()).st_nlink == 0 and self.rows > self._flushed_rows:
            lost = f"{self.path} was deleted or replaced while it was being written, so rows are lost"
            warnings.warn(f"{lost}: give each environment or writer a file of its own", stacklevel=1)
        self._flushed_rows = self.rows

    def close(self) -> None:
        self._file.close()

    def _open(self, columns: list[str], keep: int | None = None, expect: str | None = None) -> None:
        """Replace the file by a plain copy that has these columns too, and open that for appending."""
        require(all(isinstance(name, str) and name for name in columns), f"columns need text as names, not {columns}")
        comment, rows = self._comment, []
        if self.path.exists():
            old = Table(self.path, expect=expect)
            # We end every row, so an unended one may have lost digits. One that `keep` counts was whole.
            rows = old.rows[: -1 if keep is None and old.has_unended_row and not old.resaved else keep]
            if old.rows or old.resaved or not old.ends_mid_line:  # else the header itself was cut
                columns = old.columns + columns
            if old.columns and (old.resaved or (old.ends_mid_line and len(rows) != keep)):
                back_up(self.path)
            comment = old.comment if comment is None else comment
        self._columns = dict.fromkeys(columns)
        with atomic_file(self.path) as partial:
            body = "".join(_line(cells + [""] * (len(self._columns) - len(cells))) for _, cells in rows)
            partial.write_text(_head(comment, self._columns) + body, "utf-8", "backslashreplace", newline="")
        self._file = self.path.open("a", encoding="utf-8", errors="backslashreplace", newline="")
        self.rows = self._flushed_rows = len(rows)


def _head(comment: str | None, columns: Iterable[str]) -> str:
    return ("" if comment is None else f"#{comment}\n") + (_line(columns) if columns else "")


def _line(values: Iterable[Any]) -> str:
    return ",".join(map(_cell, values)) + "\n"


def _cell(value: Any) -> str:
    """Not `csv.writer`, which leaves semicolons bare: a German spreadsheet would start a formula after one."""
    if hasattr(value, "tolist") and not isinstance(value, np.floating):
        value = value.tolist()
    if value is None or (isinstance(value, float | np.floating) and value != value):
        return ""
    text = str(int(value) if isinstance(value, bool) else value)[:100_000].replace("\0", "\ufffd")  # csv's limits
    if _NEEDS_ESCAPE.match(text) and not NUMBER.fullmatch(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if re.search('[",;\t\r\n]', text) else text


def _unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _NEEDS_ESCAPE.match(cell, 1) else cell.strip()

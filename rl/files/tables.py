"""Appends to CSV logs, and reads them back even after a crash or a spreadsheet has had its turn."""

import codecs
import csv
import functools
import itertools
import numbers
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, TextIO

from rl.errors import UsageError
from rl.files.text import PathLike, read_text

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_PLAIN_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf|nan)", re.I)
_LOCAL_NUMBER = {
    ".": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:[,\s'\u2019]\d{3})+)(?:\.\d+)?(?:e[-+]?\d+)?", re.I),
    ",": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:[.\s'\u2019]\d{3})+)(?:,\d+)?(?:e[-+]?\d+)?", re.I),
}
_UNSAFE_START = re.compile(r"[-+=@#'\s]")  # a formula, a comment, our own escape, or space that gets trimmed
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_LONGEST_CELL = 100_000  # the csv module refuses to read much more


class Table:
    """A CSV file's `comment` line and `columns`. Iterating gives each data row's line number and cells.

    Titles may stand above the header if it can be recognised by the names in `expect`.
    """

    def __init__(self, path: PathLike, *, expect: Sequence[str] = ()) -> None:
        self.path = path
        self._text, plain_utf8 = _decode(path)
        self.comment: str | None = None
        self.columns: list[str] = []
        self.header_line, self.delimiter, titled = self._find_header(set(expect))
        crlf = next(itertools.islice(self._lines(), self.header_line - 1, None), "").endswith(("\r", "\r\n"))
        self.resaved = titled or crlf or not plain_utf8 or self.delimiter != ","
        self.ends_mid_line = not self._text.endswith(("\n", "\r"))

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        return self.rows()

    def rows(self, *, ended_only: bool = False) -> Iterator[tuple[int, list[str]]]:
        """A last row with no line ending counts only if it has all its cells, and never with `ended_only`."""
        width = len(self.columns)
        for line, cells, ended in itertools.islice(self._records(self.header_line, self.delimiter), 1, None):
            if not any(cells) or (not ended and (ended_only or len(cells) < width)):
                continue
            if any(cells[width:]):
                raise UsageError(
                    f"{self.path}, line {line}: more cells than the header's {width}; "
                    "name every column, quote cells that hold the separator, or delete the row"
                )
            yield line, cells[:width] + [""] * (width - len(cells))

    def plain_number(self, cell: str, line: int) -> str | None:
        """The cell's number as Python spells it, or None for text."""
        if self.has_plain_numbers and _PLAIN_NUMBER.fullmatch(cell):
            return cell
        readings = _readings(cell)
        if len(set(readings.values())) < 2:
            return next(iter(readings.values()), cell if _PLAIN_NUMBER.fullmatch(cell) else None)
        if self.decimal_mark is not None:
            return readings[self.decimal_mark]
        if self.delimiter != ";" and "." in cell:
            return readings["."]
        raise UsageError(
            f"{self.path}, line {line}: {cell!r} could be {readings['.']} or {readings[',']}; "
            "save the file with commas between cells, decimal points and no thousands separators"
        )

    @functools.cached_property
    def has_plain_numbers(self) -> bool:
        """Whether no cell can hold a decimal comma, which between commas needs quotes."""
        body = itertools.islice(self._lines(), self.header_line, None)
        return self.delimiter == "," and not (self.resaved and any('"' in line for line in body))

    @functools.cached_property
    def decimal_mark(self) -> str | None:
        """The mark that all the numbers with only one reading agree on."""
        readings = (_readings(cell) for _, cells in self for cell in cells if "," in cell or "." in cell)
        marks = {mark for reading in readings if len(reading) == 1 for mark in reading}
        return marks.pop() if len(marks) == 1 else None

    def _lines(self) -> Iterator[str]:
        return (match[0] for match in _LINE.finditer(self._text))

    def _records(self, first_line: int, delimiter: str) -> Iterator[tuple[int, list[str], bool]]:
        latest = ""
        # The extra line comes back as a record of its own unless a quote was left open.
        lines = itertools.chain(itertools.islice(self._lines(), first_line - 1, None), ["\0"])
        reader = csv.reader((latest := text for text in lines), delimiter=delimiter, skipinitialspace=True)
        line = first_line
        try:
            for cells in reader:
                if latest != "\0":
                    yield line, [_unescape(cell) for cell in cells], latest.endswith(("\n", "\r"))
                elif re.search(f"\n.*{delimiter}.*\n", cells[-1]):
                    raise csv.Error("a quote is never closed")  # it hides whole rows, so it is no mere cut
                line = first_line + reader.line_num
        except csv.Error as error:
            raise UsageError(f"{self.path}, line {line}: {error}; mend its quotes or delete it") from error

    def _find_header(self, expect: set[str]) -> tuple[int, str, bool]:
        candidates = []
        for line, text in enumerate(itertools.islice(self._lines(), 50), 1):
            if text.startswith(("#", '"#')):
                self.comment = self.comment or _comment(text)
            elif not re.fullmatch(r"sep=.\s*", text):
                header = "".join(itertools.islice(self._lines(), line - 1, line + 20))
                unquoted = re.sub(r'"[^"]*"', "", header).partition("\n")[0]
                delimiter = max(",;\t", key=unquoted.count)
                names = next(self._records(line, delimiter), (line, [], False))[1]
                if any(names):
                    candidates.append((line, delimiter, names))
                    if expect <= {*names, *map(str.lower, names)}:
                        break
        else:
            del candidates[1:]
        if not candidates:
            return len(self._text) + 1, ",", False
        line, delimiter, names = candidates[-1]
        while names and not names[-1]:
            names.pop()
        self.columns = [name or f"column {index}" for index, name in enumerate(names, 1)]
        for name in self.columns:
            if self.columns.count(name) > 1:
                raise UsageError(f"{self.path}, line {line}: two columns are called {name!r}; rename one")
        return line, delimiter, len(candidates) > 1


def back_up(path: Path) -> None:
    names = (Path(f"{path}.bak{number or ''}") for number in itertools.count())
    shutil.copyfile(path, next(name for name in names if not name.exists()))


class CsvLog:
    """A CSV file that grows by rows, and by columns when a row has a new key.

    An existing file is continued, after its first `keep` rows if that is given. One that another program
    re-saved is put back into plain form, and the original is kept beside it as `NAME.bak`.
    `comment` is a line above the header, after a `#`. A row with nothing in it is not written or counted.
    """

    def __init__(
        self, path: PathLike, *, columns: Iterable[str] = (), comment: str | None = None, keep: int | None = None
    ) -> None:
        if keep is not None and keep < 0:
            raise UsageError(f"keep is a number of rows, so it must be 0 or more, not {keep}")
        if comment is not None and re.search("[\r\n]", comment):
            raise UsageError(f"the comment of {path} must be one line: remove its line breaks")
        self.path = Path(path)
        self.rows = 0
        self._comment = comment
        self._columns: dict[str, None] = dict.fromkeys(columns)
        self._file = self._rewrite((), keep)
        self._flushed_rows = self.rows

    def append(self, row: Mapping[str, object]) -> None:
        if not row.keys() <= self._columns.keys():
            self._file.flush()
            previous, self._file = self._file, self._rewrite(row, None)
            previous.close()
        line = ",".join([_format(row.get(name)) for name in self._columns])
        if line.strip(","):  # readers skip blank rows, so counting one would shift `keep`
            self._file.write(line + "\n")
            self.rows += 1

    def flush(self) -> None:
        """Hand every row to the operating system, where it outlives this process."""
        self._file.flush()
        if self.rows > self._flushed_rows and os.fstat(self._file.fileno()).st_nlink == 0:
            warnings.warn(
                f"{self.path} was deleted or replaced while it was being written, so rows are lost: "
                "give each environment or writer a file of its own",
                stacklevel=1,
            )
        self._flushed_rows = self.rows

    def close(self) -> None:
        self._file.close()

    def _rewrite(self, new_columns: Iterable[str], keep: int | None) -> TextIO:
        """Replace the file atomically by a tidy copy with every column, and open that for appending."""
        table = Table(self.path, expect=list(self._columns)) if self.path.exists() else None
        cut_header = table and table.ends_mid_line and not table.resaved and not any(table)
        old_columns = table.columns if table and not cut_header else []
        columns = dict.fromkeys([*old_columns, *self._columns, *new_columns])
        if not all(isinstance(name, str) and name for name in columns):
            raise UsageError(f"the columns of {self.path} need text as names, not {list(columns)}")
        comment = table.comment if table and self._comment is None else self._comment
        draft = self.path.with_name(f".{self.path.name}.tmp")
        rows = 0
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with _open(draft, "w") as file:
                file.write("" if comment is None else f"#{comment}\n")
                file.write(",".join(map(_escape, columns)) + "\n" if columns else "")
                for cells in _rows_to_keep(table, keep) if table else ():
                    file.write(",".join(map(_escape, cells)) + "," * (len(columns) - len(cells)) + "\n")
                    rows += 1
                file.flush()
                os.fsync(file.fileno())
            if table and table.columns and (table.resaved or (table.ends_mid_line and rows != keep)):
                back_up(self.path)
            draft.replace(self.path)
        except (PermissionError, NotADirectoryError, FileExistsError) as error:
            raise UsageError(
                f"can't write {self.path}: {error.strerror}; close it elsewhere or choose another path"
            ) from error
        finally:
            if draft.exists():
                draft.unlink()
        self._columns, self.rows = columns, rows
        return _open(self.path, "a")


def _rows_to_keep(table: Table, keep: int | None) -> Iterator[list[str]]:
    # We end every row, so an unended one may have lost digits. One that `keep` counts was whole.
    rows = table.rows(ended_only=keep is None and not table.resaved)
    localised = table.delimiter != "," or (not table.has_plain_numbers and table.decimal_mark == ",")
    for line, cells in itertools.islice(rows, keep):
        yield [table.plain_number(cell, line) or cell for cell in cells] if localised else cells


def _open(path: Path, mode: Literal["a", "w"]) -> TextIO:
    return open(path, mode, encoding="utf-8", errors="backslashreplace", newline="")


def _decode(path: PathLike) -> tuple[str, bool]:
    """The text, and whether it was UTF-8 with no byte-order mark."""
    try:
        # Unlike `read_text`, this survives a cut inside a character and keeps line breaks in cells.
        text = codecs.getincrementaldecoder("utf-8")().decode(Path(path).read_bytes())
        plain = not text.startswith("\ufeff")
    except (OSError, UnicodeDecodeError):
        text, plain = read_text(path), False
    text = text.lstrip("\ufeff").rstrip("\0\x1a")  # a power cut can leave zeros at the end
    if "\0" in text:
        raise UsageError(f"{path} is not a text file: save it as CSV in UTF-8")
    return text, plain


def _comment(line: str) -> str:
    """Undo what a spreadsheet does to a comment: split it into cells, quote them and pad the row."""
    line = line.rstrip("\r\n")
    if line.startswith('"'):
        delimiter = re.match(r'"(?:[^"]|"")*"([,;\t])?', line)
        line = ",".join(next(csv.reader([line], delimiter=(delimiter and delimiter[1]) or ",")))
    return line[1:].rstrip(",;\t")


def _readings(cell: str) -> dict[str, str]:
    """The number that the cell holds under each decimal mark that fits it."""
    cell = cell.replace("\u2212", "-")
    readings = {
        mark: re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", ".")
        for mark, pattern in _LOCAL_NUMBER.items()
        if pattern.fullmatch(cell)
    }
    return {mark: number for mark, number in readings.items() if _PLAIN_NUMBER.fullmatch(number)}


def _format(value: object) -> str:
    if type(value) is float or type(value) is int:
        return repr(value) if value == value else ""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(int(value))  # spreadsheets would translate True
    if isinstance(value, numbers.Real):
        return str(value) if value == value else ""
    if hasattr(value, "tolist"):  # NumPy and torch values
        return _format(value.tolist())
    return _escape(str(value)[:_LONGEST_CELL])


def _escape(text: str) -> str:
    if _PLAIN_NUMBER.fullmatch(text):
        return text
    text = text.replace("\0", "\ufffd")
    if _UNSAFE_START.match(text) or text[-1:].isspace():
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _unescape(cell: str) -> str:
    if cell.startswith("'") and (_UNSAFE_START.match(cell, 1) or cell[-1].isspace()):
        return cell[1:]
    return cell.strip()

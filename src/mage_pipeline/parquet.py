"""A table on disk: Parquet that pandera checks both ways."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import pandas as pd
import pandera.pandas as pandera
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pandera.errors import SchemaError, SchemaErrors
from pandera.pandas import Check

from mage_pipeline.errors import InputError
from mage_pipeline.files import FORMAT, check_format, digest_path, replacing


class Rule(NamedTuple):
    wording: str
    holds: Callable[[pa.ChunkedArray], pa.ChunkedArray]


class Column(NamedTuple):
    kind: pa.DataType
    rule: Rule | None = None
    nullable: bool = False
    added: bool = False
    """Older files lack it, and are read with nulls in its place."""


RowT = TypeVar("RowT")
_RECENT = 8


class Table(Generic[RowT]):
    def __init__(
        self, name: str, row: type[RowT], columns: dict[str, Column], key: list[str], checks: Sequence[Check] = ()
    ) -> None:
        self.name, self.row, self.file = name, row, f"{name}.parquet"
        self.arrow = pa.schema(
            [(title, column.kind) for title, column in columns.items()], {"table": name, "format": str(FORMAT)}
        )
        self._layout = pandera.DataFrameSchema(
            {title: pandera.Column(pd.ArrowDtype(column.kind), nullable=True) for title, column in columns.items()},
            strict=True,
        )
        values = [_check_column(title, column) for title, column in columns.items() if column.rule]
        required = [title for title, column in columns.items() if not (column.nullable or column.added)]
        self._added = [title for title, column in columns.items() if column.added]
        self._values = pandera.DataFrameSchema(checks=[_check_filled(required), *values, _check_key(key), *checks])
        self._written: dict[str, list[RowT]] = {}
        """The newest tables, by digest. The next tasks read them at once, and need not parse and check them again."""

    def write(self, path: Path, rows: Iterable[RowT]) -> None:
        kept = list(rows)
        table = pa.Table.from_pylist([vars(row) for row in kept], self.arrow)  # Arrow has enforced the layout.
        self._validate(table, path, self._values)
        with replacing(path) as draft:
            pq.write_table(table, draft, compression="zstd", write_statistics=False)
        self._written = dict([*self._written.items()][-_RECENT:]) | {digest_path(path): kept}

    def recall(self, path: Path) -> list[RowT]:
        """Like `read`, but the rows that this process has just written come back as they were given."""
        return self._written.get(digest_path(path)) or self.read(path)

    def read(self, path: Path) -> list[RowT]:
        try:
            table = pq.ParquetFile(path).read()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read the table {path}: {error}") from None
        metadata = table.schema.metadata or {}
        if metadata.get(b"table") != self.name.encode():
            raise InputError(f"{path} is not a table of {self.name}.")
        stated = metadata.get(b"format", b"")
        check_format(int(stated) if stated.isdigit() else None, path)
        for title in self._added:
            if title not in table.column_names:
                table = table.append_column(title, pa.nulls(len(table), self.arrow.field(title).type))
        self._validate(table, path, self._layout, self._values)
        return [self.row(**fields) for fields in table.to_pylist()]

    def _validate(self, table: pa.Table, path: Path, *schemas: pandera.DataFrameSchema) -> None:
        frame = table.to_pandas(types_mapper=pd.ArrowDtype, use_threads=False)
        try:
            for schema in schemas:
                schema.validate(frame, inplace=True)
        except (SchemaError, SchemaErrors) as error:
            raise InputError(f"{path} breaks the schema of {self.name}: {error!s:.500}") from None


def load_pandera() -> None:
    """It imports much of itself, and Hypothesis if that is installed, only at its first check."""
    pandera.DataFrameSchema().validate(pd.DataFrame())


# These check the whole frame with Arrow's functions, which takes a fifth of the time of pandera's column checks.
def _check_column(title: str, column: Column) -> Check:
    assert column.rule
    wording, holds = column.rule
    return Check(lambda frame: _all(holds(pa.array(frame[title]))), error=f"{title} is {wording}")


def _check_filled(titles: Sequence[str]) -> Check:
    return Check(
        lambda frame: not any(pa.array(frame[title]).null_count for title in titles), error="no value is missing"
    )


def _check_key(key: Sequence[str]) -> Check:
    def distinct(frame: pd.DataFrame) -> bool:
        return len({*zip(*(pa.array(frame[title]).to_pylist() for title in key), strict=True)}) == len(frame)

    return Check(distinct, error=f"no two rows have the same {', '.join(key)}")


def _all(verdicts: pa.ChunkedArray) -> bool:
    return bool(pc.all(verdicts, min_count=0).as_py())

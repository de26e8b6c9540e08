"""A table on disk. Its Arrow types and its pandera checks both come from the dataclass of its rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from functools import cached_property
from math import inf
from operator import attrgetter
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, get_args, get_origin, is_typeddict

from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import FORMAT, check_format, replacing

# Arrow, pandas and pandera are imported inside the functions, so that `mage-pipeline check` need not wait for them.
RowT = TypeVar("RowT")
_BATCH = 2048
_SCALARS = {int: "int64", float: "float64", str: "string", bool: "bool"}
_ITEMS = _SCALARS | {int: "int32", float: "float32"}


class Bounds(NamedTuple):
    """Annotates a number with the least and the most that it may be."""

    low: float
    high: float = inf


Count = Annotated[int, Bounds(0)]
Share = Annotated[float, Bounds(0, 1)]


@dataclass(frozen=True, eq=False)
class Table(Generic[RowT]):
    """A Parquet table of dataclass rows. A field whose default is None may be absent from older files.

    In a field's metadata, `column` gives it another name in the file, or with None, leaves it out.
    """

    name: str
    row: type[RowT]
    key: Sequence[str]
    """The columns that no two rows may share."""
    checks: Mapping[str, Callable[[Any], bool]] = field(default_factory=dict)
    """More checks of the whole DataFrame, by what each requires."""
    without: Sequence[str] = ()

    @property
    def file(self) -> str:
        return f"{self.name}.parquet"

    def save(self, folder: Path, rows: Sequence[RowT]) -> None:
        """A table without rows has no file."""
        if rows:
            self.write(folder / self.file, rows)

    def load(self, folder: Path) -> list[RowT]:
        return self.read(folder / self.file) if (folder / self.file).exists() else []

    def by_column(self, rows: Sequence[RowT]) -> dict[str, list[Any]]:
        return {name: [*map(attrgetter(column.name), rows)] for name, column in self._columns.items()}

    def write(self, path: Path, rows: Sequence[RowT]) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.Table.from_pydict(self.by_column(rows), self._arrow)
        # Most of a prompt repeats the row before. Parquet stores a text's new end, and zstd finds the same in ids.
        texts = {column.name: "DELTA_BYTE_ARRAY" for column in self._arrow if column.type == pa.string()}
        self._validate(table, path)
        with replacing(path) as draft:
            pq.write_table(
                table, draft, compression="zstd", write_statistics=False, use_dictionary=False, column_encoding=texts
            )

    def read(self, path: Path) -> list[RowT]:
        import pyarrow as pa

        with self._open(path) as file:
            table = file.read()
        for column in self._arrow:
            if column.name not in table.column_names:
                table = table.append_column(column.name, pa.nulls(len(table), column.type))
        self._validate(table, path)
        table = table.rename_columns([self._columns[name].name for name in table.column_names])
        return [self.row(**values) for values in table.to_pylist(maps_as_pydicts="strict")]

    def read_columns(self, path: Path, names: Sequence[str]) -> Any:
        """Some columns of a table that may be too large to read whole, as a DataFrame indexed by row number."""
        with self._open(path) as file:
            return file.read(names).to_pandas()

    def read_cells(self, path: Path, names: Sequence[str], rows: Iterable[int]) -> list[dict[str, Any]]:
        """Those columns of the rows with those numbers, in the file's order. The rest is never held in memory."""
        wanted, first, cells = sorted(rows), 0, list[dict[str, Any]]()
        with self._open(path) as file:
            for batch in file.iter_batches(_BATCH, columns=names):
                if here := wanted[len(cells) : bisect_left(wanted, first + len(batch))]:
                    cells += batch.take([row - first for row in here]).to_pylist()
                if len(cells) == len(wanted):
                    break
                first += len(batch)
        return cells

    @contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        """The file, once its name, format and column types are checked."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(path) as file:
                self._check_header(file.schema_arrow, path)
                yield file
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"cannot read the table {path}: {error}") from None

    def _check_header(self, stored: Any, path: Path) -> None:
        metadata = stored.metadata or {}
        if metadata.get(b"table") != self.name.encode():
            raise InputError(f"{path} is not a table of {self.name}.")
        stated = metadata.get(b"format", b"")
        check_format(int(stated) if stated.isdigit() else None, path)
        found, wanted = ({column.name: column.type for column in schema} for schema in (stored, self._arrow))
        found = {name: wanted[name] for name, column in self._columns.items() if column.default is None} | found
        if wrong := [name for name in found | wanted if found.get(name) != wanted.get(name)]:
            raise InputError(f"{path} breaks the schema of {self.name} in the columns {', '.join(wrong)}.")

    @cached_property
    def _columns(self) -> dict[str, Any]:
        named = {own.metadata.get("column", own.name): own for own in fields(self.row)}  # type: ignore[arg-type]
        return {name: own for name, own in named.items() if name and name not in self.without}

    @cached_property
    def _arrow(self) -> Any:
        import pyarrow as pa

        types = [(name, _arrow_type(_without_none(column.type), _SCALARS)) for name, column in self._columns.items()]
        return pa.schema(types, {"table": self.name, "format": str(FORMAT)})

    @cached_property
    def _schema(self) -> Any:
        import pandera.pandas as pandera

        required = [name for name, column in self._columns.items() if _without_none(column.type) is column.type]
        checks = {
            "no value is missing": lambda frame: not any(frame[name].hasnans for name in required),
            f"no two rows have the same {', '.join(self.key)}": lambda frame: not frame.duplicated(self.key).any(),
            **dict(check for name, column in self._columns.items() for check in _checks(name, column.type)),
            **self.checks,
        }
        return pandera.DataFrameSchema(checks=[pandera.Check(holds, error=rule) for rule, holds in checks.items()])

    def _validate(self, table: Any, path: Path) -> None:
        import pandas as pd
        from pandera.errors import SchemaError, SchemaErrors

        try:
            self._schema.validate(table.to_pandas(types_mapper=pd.ArrowDtype, use_threads=False), inplace=True)
        except (SchemaError, SchemaErrors) as error:
            raise InputError(f"{path} breaks the schema of {self.name}: {error!s:.500}") from None


def _without_none(annotation: Any) -> Any:
    return get_args(annotation)[0] if NoneType in get_args(annotation) else annotation


def _arrow_type(annotation: Any, aliases: Mapping[Any, str]) -> Any:
    import pyarrow as pa

    if get_origin(annotation) is Sequence:
        return pa.list_(_arrow_type(get_args(annotation)[0], _ITEMS))
    if get_origin(annotation) is Mapping:
        return pa.map_(*(_arrow_type(part, _SCALARS) for part in get_args(annotation)))
    if is_typeddict(annotation):
        parts = annotation.__annotations__
        return pa.struct({name: _arrow_type(_without_none(part), _SCALARS) for name, part in parts.items()})
    if get_origin(annotation) is Annotated:
        return _arrow_type(get_args(annotation)[0], aliases)
    return pa.type_for_alias(aliases[str if get_origin(annotation) is Literal else annotation])


def _checks(name: str, annotation: Any) -> Iterator[tuple[str, Callable[[Any], bool]]]:
    """A check of one column, if its type needs one. Arrow runs it in a fifth of the time of pandera's own."""
    import pyarrow as pa
    import pyarrow.compute as pc

    def rule(wording: str, test: Callable[[Any], Any]) -> tuple[str, Callable[[Any], bool]]:
        return f"{name} is {wording}", lambda frame: pc.all(test(pa.array(frame[name])), min_count=0).as_py()

    kind = _without_none(annotation)
    if get_origin(kind) is Literal:
        yield rule(f"one of {get_args(kind)}", lambda values: pc.is_in(values, pa.array(get_args(kind))))
    elif get_origin(kind) is Annotated:
        low, high = get_args(kind)[1]
        yield rule(f"at least {low}", lambda values: pc.greater_equal(values, low))
        if high < inf:
            yield rule(f"at most {high}", lambda values: pc.less_equal(values, high))
    elif kind is float:
        yield rule("finite", pc.is_finite)

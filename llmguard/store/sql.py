"""Statement builders and column encodings that work on both SQLite and PostgreSQL."""

import importlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar, cast

import msgspec
import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

if TYPE_CHECKING:
    from sqlalchemy.dialects.sqlite import Insert

T = TypeVar("T")
Row = sa.Row[*tuple[Any, ...]]
Rows = Sequence[Row]

MAX_IN_LIST_SIZE = 500  # SQLite before 3.32 allows 999 parameters per statement.


def build_insert(db: sa.Connection, table: sa.Table) -> "Insert":
    """Return an INSERT that supports `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return cast("Insert", importlib.import_module(f"sqlalchemy.dialects.{db.dialect.name}").insert(table))


def insert_rows(db: sa.Connection, table: sa.Table, rows: list[tuple[Any, ...]], on_conflict: str = "") -> None:
    """Insert tuples in column order through the driver, which avoids SQLAlchemy's per-row overhead."""
    db.exec_driver_sql(_build_insert_sql(db.dialect.name, table, range(len(table.columns)), on_conflict), rows)


def insert_sparse_rows(db: sa.Connection, table: sa.Table, rows: list[tuple[Any, ...]]) -> None:
    """Like `insert_rows`, but omit the columns that are null in every row. sqlite3 is slow to bind None."""
    columns = enumerate(zip(*rows, strict=True))
    indices = tuple([index for index, values in columns if values[0] is not None or values.count(None) < len(rows)])
    db.exec_driver_sql(_build_insert_sql(db.dialect.name, table, indices, ""), list(map(itemgetter(*indices), rows)))


@lru_cache(maxsize=256)
def _build_insert_sql(dialect_name: str, table: sa.Table, column_indices: Sequence[int], on_conflict: str) -> str:
    names = ", ".join(f'"{table.columns[index].name}"' for index in column_indices)
    placeholders = ", ".join(["?" if dialect_name == "sqlite" else "%s"] * len(column_indices))
    return f"INSERT INTO {table.name} ({names}) VALUES ({placeholders}) {on_conflict}"


def count_affected_rows(db: sa.Connection, statement: "Insert") -> int:
    """Execute `statement` and return the number of rows that it wrote. SQLite has no RETURNING before 3.35."""
    return db.execute(statement, execution_options={"preserve_rowcount": True}).rowcount


class _Position(FunctionElement[int]):
    """The one-based position of the second argument in the first, or 0. Both are text, or both are bytes."""

    type = sa.Integer()
    inherit_cache = True


@compiles(_Position)
def _compile_position(element: _Position, compiler: SQLCompiler, **options: Any) -> str:
    value, part = (compiler.process(clause, **options) for clause in element.clauses)
    return f"instr({value}, {part})" if compiler.dialect.name == "sqlite" else f"position(({part}) IN ({value}))"


def build_contains(column: sa.ColumnElement[Any], part: str | bytes) -> sa.ColumnElement[bool]:
    """Return the condition that `column` contains `part`. SQLite's LIKE ignores case, and does not match bytes."""
    return _Position(column, sa.literal(part)) > 0


def iter_batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Split `values` into slices that fit an IN list."""
    return (values[start : start + MAX_IN_LIST_SIZE] for start in range(0, len(values), MAX_IN_LIST_SIZE))


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def encode_set(names: Iterable[str]) -> str:
    """Encode `names` as ",a,b,", so that `contains(encode_set([name]))` matches only a whole name."""
    return f",{','.join(names)},"


def decode_set(names: str | None) -> list[str]:
    return [name for name in (names or "").split(",") if name]

"""The manifests of working folders. A row is one version of a path, between two places in history."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from ...contracts.sandbox import StoredFile, path_bytes, path_of
from .. import statements
from ..pool import Reader
from ..schema import artifacts, sandbox_files
from ..statements import Statement, Write

_f = sandbox_files.c
_CURRENT = sa.select(*_f[*StoredFile._fields]).where(
    _f.session_id == sa.bindparam("session_id"), _f.end_position.is_(None)
)
_ALL = Statement(_CURRENT)
_HAS_CONTENT = sa.exists().where(
    artifacts.c.id == _f.artifact_id,
    artifacts.c.state == "ready",
    artifacts.c.sweep_time > sa.func.now(),
)
_UNEXPIRED = _CURRENT.where(sa.or_(_f.artifact_id == "", _HAS_CONTENT))
_FIND = Statement(_UNEXPIRED.where(_f.path == sa.bindparam("path")))
_PAGE = Statement(
    _UNEXPIRED.where(_f.path > sa.bindparam("after"), _f.path < sa.bindparam("before"))
    .order_by(_f.path)
    .limit(sa.bindparam("count"))
)


def _load(row: Any) -> StoredFile:
    return StoredFile(*row)._replace(path=path_of(row["path"]), target=path_of(row["target"]))


async def current(reader: Reader, session_id: str) -> list[StoredFile]:
    return [_load(row) for row in await reader.fetch(*_ALL(session_id=session_id))]


async def find(reader: Reader, session_id: str, path: str) -> StoredFile | None:
    row = await reader.fetchrow(*_FIND(session_id=session_id, path=path_bytes(path)))
    return _load(row) if row else None


async def list_under(
    reader: Reader, session_id: str, folder: str, after: bytes, count: int
) -> list[StoredFile]:
    """At every depth, in the order of their paths' bytes."""
    # A path that starts with `a/` is before `a0`, and none is as long as the other bound.
    first, before = (
        (path_bytes(f"{folder}/"), path_bytes(f"{folder}0")) if folder else (b"", b"\xff" * 256)
    )
    page = _PAGE(session_id=session_id, after=max(first, after), before=before, count=count)
    return [_load(row) for row in await reader.fetch(*page)]


_END = (
    sa.update(sandbox_files)
    .where(_f.session_id == sa.bindparam("of_session"), _f.end_position.is_(None))
    .where(_f.path == sa.any_(sa.bindparam("paths", type_=sa.ARRAY(sa.LargeBinary))))
    .values(end_position=sa.bindparam("position"), end_time=sa.func.now())
)
_ADD = statements.insert_into(sandbox_files, ("session_id", "start_position"), StoredFile._fields)


def end(session_id: str, paths: Sequence[str], position: int) -> Write:
    return Write(_END, of_session=session_id, paths=list(map(path_bytes, paths)), position=position)


def add(session_id: str, files: Sequence[StoredFile], position: int) -> Write:
    columns: dict[str, Any] = dict(zip(StoredFile._fields, zip(*files, strict=True), strict=True))
    for name in ("path", "target"):
        columns[name] = list(map(path_bytes, columns[name]))
    return Write(_ADD, session_id=session_id, start_position=position, **columns)


class Past(NamedTuple):
    """A folder's rows up to a position in history."""

    rows: int
    last_change: int
    artifact_ids: list[str]


async def read_past(reader: Reader, session_id: str, end: int) -> Past:
    [row] = await reader.fetch(
        """SELECT count(*), coalesce(max(start_position), 0), coalesce(array_agg(DISTINCT artifact_id), '{}')
           FROM sandbox_files WHERE session_id = $1 AND start_position <= $2""",
        *(session_id, end),
    )
    return Past(*row)


_has_ended = _f.end_position <= sa.bindparam("end")
_COPY = sa.insert(sandbox_files).from_select(
    ["session_id", "start_position", *StoredFile._fields, "end_position", "end_time"],
    sa.select(
        sa.bindparam("fork_id", type_=sa.Text).label("session_id"),
        *_f["start_position", *StoredFile._fields],
        *(
            sa.case((_has_ended, column)).label(column.name)
            for column in _f["end_position", "end_time"]
        ),
    ).where(_f.session_id == sa.bindparam("source_id"), _f.start_position <= sa.bindparam("end")),
)


def copy(source_id: str, fork_id: str, end: int) -> Write:
    """With the earlier versions, so that the fork can be forked at any turn too."""
    return Write(_COPY, source_id=source_id, fork_id=fork_id, end=end)

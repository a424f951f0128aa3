"""Rows in the form that the user's function takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from prefect_chunks.storage.columns.arrays import JSON
from prefect_chunks.storage.columns.media import kinds_in
from prefect_chunks.storage.columns.notes import feature_of
from prefect_chunks.storage.columns.tables import to_python

Decoders = Mapping[str, Callable[[Any], Any]]


class NotYetDecoded:
    """Seen only by C code that reads a dict's memory, such as orjson: give that `dict(batch)`."""


_UNREAD: Any = NotYetDecoded()


class Lazy(dict[str, Any]):
    """A row or batch whose images and sounds are decoded when they are first touched."""

    def __init__(self, readers: Mapping[str, Callable[[], Any]]) -> None:
        super().__init__(dict.fromkeys(readers, _UNREAD))
        self.readers = readers
        self.decoded: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        if value is _UNREAD:
            value = self[name] = self.decoded[name] = self.readers[name]()
        return value

    def __iter__(self) -> Iterator[str]:
        # Defining this makes `{**batch}` and `dict(batch)` go through `__getitem__`.
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def pop(self, name: str, *default: Any) -> Any:
        self.get(name)
        return super().pop(name, *default)

    def setdefault(self, name: str, default: Any = None) -> Any:
        self.get(name)
        return super().setdefault(name, default)

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self}

    def __eq__(self, other: object) -> bool:
        return self.copy() == other

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())

    def touched(self) -> dict[str, Any]:
        return {name: value for name, value in super().items() if value is not _UNREAD}


def media_features(fields: Iterable[pa.Field]) -> dict[str, Any]:
    return {f.name: feature for f in fields if kinds_in(feature := feature_of(f))}


def media_decoders(fields: Iterable[pa.Field]) -> Decoders:
    """By column, what turns a stored image, sound or the like into an object, as `datasets` does."""
    stored = media_features(fields)
    if not stored:
        return {}
    from datasets import Features

    features = Features.from_dict(stored)

    def decode(name: str, value: Any) -> Any:
        return features.decode_column([value], name)[0]

    return {name: partial(decode, name) for name in stored}


def decoded(values: dict[str, Any], decoders: Decoders, batched: bool) -> dict[str, Any]:
    """A row, or a batch of columns, as the function sees it."""

    def read(name: str, value: Any) -> Any:
        if name not in decoders:
            return value
        return list(map(decoders[name], value)) if batched else decoders[name](value)

    return (
        Lazy({name: partial(read, name, v) for name, v in values.items()}) if decoders else values
    )


def batch_of_table(table: pa.Table, batch_format: str) -> Any:
    if batch_format == "arrow":
        return table
    if batch_format == "pandas":
        import pandas as pd

        columns = {name: _series(table[name]) for name in table.column_names}
        return pd.DataFrame(columns, index=pd.RangeIndex(table.num_rows))
    columns = {name: to_python(table[name]) for name in table.column_names}
    return decoded(columns, media_decoders(table.schema), batched=True)


def _series(column: pa.ChunkedArray) -> Any:
    """Left alone, pandas would turn integers beside nulls into floats, at any depth."""
    import pandas as pd

    if pa.types.is_nested(column.type) or column.type == JSON:
        return pd.Series(to_python(column), dtype=object)
    if pa.types.is_integer(column.type) and column.null_count:
        name = str(column.type).capitalize().replace("Ui", "UI")
        return column.to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(name))
    return column.to_pandas()

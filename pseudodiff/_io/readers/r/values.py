"""Convert parsed R values to NumPy, SciPy and pandas objects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from rdata.parser import RObject, RObjectType

NUMERIC_TYPES = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL)


class RValue:
    """A parsed R object. `value["name"]` is an attribute or an S4 slot, and is R's NULL if there is none."""

    def __init__(self, parsed: RObject | None) -> None:
        parsed = parsed and (parsed.referenced_object or parsed)
        # The only symbols in the slots that are read are R's placeholder for NULL.
        is_null = parsed is None or parsed.info.type in (RObjectType.NILVALUE, RObjectType.SYM)
        self.type = None if parsed is None or is_null else parsed.info.type
        self.data: Any = [] if parsed is None or is_null or parsed.value is None else parsed.value
        self._attributes = {}
        node = parsed and parsed.attributes
        while node is not None and node.tag is not None:
            symbol = node.tag.referenced_object or node.tag
            self._attributes[symbol.value.value.decode(errors="replace")] = node.value[0]
            node = node.value[1]

    def __getitem__(self, name: str) -> RValue:
        return RValue(self._attributes.get(name))

    def __contains__(self, name: str) -> bool:
        return name in self._attributes

    @property
    def class_name(self) -> str:
        return self["class"].data[0] if "class" in self else self.type.name.lower() if self.type else "NULL"

    def get_items(self) -> dict[str, RValue]:
        """Return the elements of a list, or of a Bioconductor List or DataFrame, by name or else by index."""
        if "listData" in self:
            return self["listData"].get_items()
        if self.type != RObjectType.VEC:
            return {}
        names = self["names"].data or [None] * len(self.data)
        return {
            name or str(index): RValue(item) for index, (name, item) in enumerate(zip(names, self.data, strict=True))
        }

    def get_dimnames(self, axis: int) -> list[str]:
        """Return the row names (`axis` 0) or column names (1) of a matrix, or an empty list."""
        dimnames = self["Dimnames" if "Dimnames" in self else "dimnames"].data
        return RValue(dimnames[axis]).data if dimnames else []

    def to_array(self) -> np.ndarray | None:
        """Convert a dense numeric matrix, with NaN for NA. Return `None` for any other object."""
        values, shape = (self["x"], self["Dim"].data) if self.class_name == "dgeMatrix" else (self, self["dim"].data)
        if values.type not in NUMERIC_TYPES or len(shape) != 2:
            return None
        data = np.ma.filled(values.data.astype(float), np.nan) if np.ma.isMaskedArray(values.data) else values.data
        return data.reshape(shape, order="F")

    def to_counts(self) -> sp.csr_matrix | None:
        """Convert a [genes, cells] matrix to float32 [cells, genes]. Return `None` unless the file holds its values."""
        if (array := self.to_array()) is not None:
            return sp.csr_matrix(array.T, dtype=np.float32)
        if self.class_name not in ("dgCMatrix", "dgRMatrix", "dgTMatrix"):
            return None
        values = self["x"].data.astype(np.float32)
        shape = tuple(self["Dim"].data[::-1].tolist())
        if self.class_name == "dgTMatrix":
            return sp.csr_matrix((values, (self["j"].data, self["i"].data)), shape)
        matrix_type, indices = (sp.csr_matrix, self["i"]) if "i" in self else (sp.csc_matrix, self["j"])
        matrix = matrix_type((values, indices.data, self["p"].data), shape)
        matrix.check_format()  # SciPy crashes on invalid indices
        return matrix.tocsr()

    def to_table(self, index: Sequence[str]) -> pd.DataFrame:
        """Convert a data.frame or a Bioconductor DataFrame, without its list and matrix columns."""
        columns = {name: value.to_column() for name, value in self.get_items().items()}
        vectors = {name: column for name, column in columns.items() if column is not None and len(column) == len(index)}
        return pd.DataFrame(vectors, index=pd.Index(index, dtype=str))

    def to_column(self) -> Any:
        """Convert a vector, with strings as categoricals. Return `None` for any other object."""
        if self.class_name == "Rle":
            values = self["values"].to_column()
            return None if values is None else values.repeat(self["lengths"].data)
        if self.type == RObjectType.STR:
            return pd.Categorical(self.data)
        if self.type not in NUMERIC_TYPES:
            return None
        classes = self["class"].data
        if "factor" in classes:
            levels = self["levels"].data
            categories = list(dict.fromkeys(level for level in levels if level is not None))
            labels = np.array([None, *levels], object)[np.ma.filled(self.data, 0)]
            return pd.Categorical(labels, categories, ordered="ordered" in classes)
        values = self.data
        if np.ma.isMaskedArray(values):
            values = pd.array(values.tolist(), "boolean" if self.type == RObjectType.LGL else "Int32")
        if "Date" in classes or "POSIXct" in classes:  # AnnData cannot store dates
            dates = pd.to_datetime(values, unit="D" if "Date" in classes else "s")
            return (
                pd.Categorical(dates).rename_categories(dates.dropna().unique().sort_values().astype(str)).as_ordered()
            )
        return values

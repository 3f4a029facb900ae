"""Parse the barcode and feature tables of a count matrix. Columns are identified by their values, not their order."""

import gzip
import re
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from pseudodiff._errors import InputError
from pseudodiff._input.identifiers import is_gene_feature_type

GENE_FEATURE_TYPE = "gene expression"
OTHER_FEATURE_TYPES = (
    *("antibody capture", "antigen capture", "crispr guide capture", "multiplexing capture"),
    *("custom", "peaks", "protein expression"),
)
BARCODE_PATTERN = r"[ACGT]{12}"
SAMPLED_ROW_COUNT = 200  # rows that determine the delimiter and the role of a column
MAX_HEADER_ROWS = 5
_HEADER_FIELD = re.compile(
    r"x|v\d|(#|gene|feature|cell|ensembl|barcode|symbol|name|id|type|index|obs|var|s|[ ._])+", re.IGNORECASE
)
_SPACE_DELIMITED_ROW = re.compile(r'".*" .*|\d+ \S+\s*')  # as from R's write.table


def read_table(file: Path) -> pd.DataFrame:
    """Read a delimited text file as stripped strings, without empty rows and columns. A header stays as a row."""
    try:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as stream:
            lines = list(islice(filter(str.strip, stream), SAMPLED_ROW_COUNT))
        delimiter = _detect_delimiter(lines[min(MAX_HEADER_ROWS, len(lines) // 2) :])
        column_count = 1 + max(line.count(delimiter) for line in lines) if lines else 1
        table = pd.read_csv(
            file, sep=delimiter, names=range(column_count), dtype=str, keep_default_na=False, encoding="utf-8-sig"
        )
    except (ValueError, OSError, EOFError) as error:
        raise InputError(f"Cannot read {file} as a table of UTF-8 text: {error}") from error
    table = table.fillna("").apply(lambda column: column.str.strip())
    is_filled = table != ""
    return table.loc[is_filled.any(axis=1), is_filled.any(axis=0)]


def has_row_count(table: pd.DataFrame, row_count: int) -> bool:
    """Return whether `table` has `row_count` rows, apart from a header and the title rows above it."""
    extra_row_count = len(table) - row_count
    if not 0 < extra_row_count <= MAX_HEADER_ROWS:
        return extra_row_count == 0
    fields = [field for field in table.iloc[extra_row_count - 1] if field]
    is_numbered = fields == [str(index) for index in range(len(fields))]  # the default header of pandas
    return is_numbered or any(map(_HEADER_FIELD.fullmatch, fields))


def parse_barcodes(table: pd.DataFrame, file: Path) -> pd.Index:
    """Return the cell names: the first column of `table` that is unique, nucleotide-like and not numeric, if any is."""

    def rank_column(column: pd.Series) -> tuple[bool, ...]:
        return column.is_unique, matches_most(column, BARCODE_PATTERN), not _is_integer(column)

    columns = _list_data_columns(table)
    names = columns[0] if len(columns) == 1 else max(columns, key=rank_column)
    if (names == "").any():
        raise InputError(f"{file} has no cell name for cell {np.argmax(names == '') + 1:,}. It needs one per row.")
    return pd.Index(names.to_numpy())


def parse_features(table: pd.DataFrame, file: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Return `var` of the genes, indexed by symbol and with the column "gene_ids", and their mask [features]."""
    type_column = _find_feature_type_column(table)
    is_gene = np.ones(len(table), bool) if type_column is None else _get_gene_mask(table[type_column], file)
    gene_table = table.loc[is_gene, table.columns != type_column]
    columns = [column for column in _list_data_columns(gene_table) if _is_mostly_unique(column)]
    text_columns = [column for column in columns if not _is_integer(column)]
    columns = text_columns if len(text_columns) > 1 else columns  # an integer column may hold Entrez IDs
    if not columns or matches_most(columns[0], r"\s"):
        raise InputError(
            f"{file} has no column of gene identifiers; its first row is {table.iloc[0].tolist()}. It needs one row "
            "per feature, with the identifier, the symbol and the feature type separated by tabs."
        )
    gene_ids = columns[0]
    symbols = columns[1] if len(columns) > 1 and not matches_most(columns[1], r"\s") else gene_ids
    if _is_accession(symbols) and not _is_accession(gene_ids):
        gene_ids, symbols = symbols, gene_ids
    symbols = symbols.where(symbols != "", gene_ids)
    return pd.DataFrame({"gene_ids": gene_ids.to_numpy()}, index=symbols.to_numpy()), is_gene


def _find_feature_type_column(table: pd.DataFrame) -> str | int | None:
    """Find the column of `table` that holds 10x Genomics feature types."""
    feature_types = (GENE_FEATURE_TYPE, *OTHER_FEATURE_TYPES)
    for key, column in table.items():
        is_feature_type = _normalize_feature_types(column).isin(feature_types)
        if is_feature_type.any() and (is_feature_type.all() or not _is_mostly_unique(column)):
            return key
    return None


def _get_gene_mask(feature_types: pd.Series, file: Path) -> np.ndarray:
    """Return the mask [features] of the gene expression features. Raise `InputError` if there are none."""
    if _normalize_feature_types(feature_types).isin(OTHER_FEATURE_TYPES).all():
        raise InputError(f"{file} has no Gene Expression features, only {', '.join(feature_types.unique())}.")
    return is_gene_feature_type(feature_types)


def matches_most(names: pd.Series | pd.Index, pattern: str) -> bool:
    """Return whether most of `names`, judged on an evenly spaced sample, contain the regular expression `pattern`."""
    sample = names.array[:: 1 + len(names) // SAMPLED_ROW_COUNT]
    return 2 * sum(bool(re.search(pattern, str(name))) for name in sample) > len(sample)


def _detect_delimiter(lines: list[str]) -> str:
    """Return the first delimiter that most of `lines` contain, or a tab for a single column."""
    for delimiter in "\t;,":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter
    return " " if all(_SPACE_DELIMITED_ROW.match(line) for line in lines) else "\t"


def _list_data_columns(table: pd.DataFrame) -> list[pd.Series]:
    """Return the columns of `table`, without duplicates, and without row numbers unless there is no other column."""
    columns: list[pd.Series] = []
    for _, column in table.items():
        if not any(map(column.equals, columns)):
            columns.append(column)
    return [column for column in columns if not _is_row_number(column)] or columns


def _is_row_number(column: pd.Series) -> bool:
    if not (_is_integer(column) and column.iloc[0] in ("0", "1")):
        return False
    return bool((np.diff(pd.to_numeric(column, errors="coerce")) > 0).all())


def _is_integer(column: pd.Series) -> bool:
    return matches_most(column, r"^-?\d+$")


def _is_mostly_unique(column: pd.Series) -> bool:
    """Distinguish names from annotations such as the chromosome or the biotype."""
    values = column[column != ""]
    return 2 * values.nunique() > len(values)


def _is_accession(column: pd.Series) -> bool:
    """Return whether most values differ only in their digits, as database identifiers do and symbols do not."""
    prefix = column.str.replace(r"[\d.]", "", regex=True)
    return 2 * prefix.value_counts().iloc[0] > len(prefix)


def _normalize_feature_types(column: pd.Series) -> pd.Series:
    return column.astype(str).str.lower().str.replace(r"[\s._]+", " ", regex=True)

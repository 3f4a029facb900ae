"""Gene identifiers: `var_names`, the ID and symbol columns of `var`, Ensembl versions and genome prefixes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

NO_MATCH = -1

# Names of `var` columns after `_normalize_column_name`, in order of preference.
ID_COLUMNS = ("geneid", "ensemblid", "ensemblgeneid", "ensembl", "ensembleid", "featureid", "accession", "id")
SYMBOL_COLUMNS = (
    *("genesymbol", "symbol", "featurename", "genename", "geneshortname"),
    *("hgncsymbol", "mgisymbol", "externalgenename", "gene", "feature", "name"),
)
FEATURE_TYPE_COLUMNS = ("featuretype", "type")  # the second is DropletUtils'
GENE_FEATURE_TYPES = ("geneexpression", "gex", "rna")  # after `_normalize_column_name`

ENSEMBL_ID = r"ENS[A-Z]*G\d{11}"
# Any genome prefix and version. The version of other names is not removed: AL627309.1 and AL627309.3 are two genes.
_DECORATED_ENSEMBL_ID = re.compile(rf"(?:.*[_-])?({ENSEMBL_ID})(?:\.\d+)?")
# Cell Ranger pads the prefix with underscores, which Seurat replaces with hyphens.
_GENOME_NAMES = (r"GRC[a-z]\d+", r"(?:hg|mm|rn|dm|danRer)\d+")


def is_gene_feature_type(feature_types: pd.Series) -> np.ndarray:
    """Return the mask [features] of genes, as opposed to antibodies, hashtags, guides, peaks and controls.

    Features without a type count as genes. If no type is gene expression, all features do: the column then holds
    biotypes, or the data is a single other modality.
    """
    codes, categories = pd.factorize(feature_types)
    types = np.array([*map(_normalize_column_name, categories), ""])  # a missing value has the code -1
    is_gene_type = np.isin(types, GENE_FEATURE_TYPES)
    if not is_gene_type.any():
        return np.ones(len(codes), bool)
    return (is_gene_type | np.isin(types, ["", "nan"]))[codes]


def select_columns(columns: pd.Index, normalized_names: tuple[str, ...]) -> list[str]:
    """Return the unique `columns` that have one of the `normalized_names`, in the order of those."""
    unique_columns = columns.drop_duplicates(keep=False)
    return [column for name in normalized_names for column in unique_columns if _normalize_column_name(column) == name]


@dataclass(frozen=True)
class GeneIdentifiers:
    """The names of a list of genes. Each Series maps gene indices to strings, and omits genes without such a name."""

    var_names: pd.Series
    id_columns: list[pd.Series]
    symbol_columns: list[pd.Series]
    has_explicit_symbols: bool  # the first of `symbol_columns` is the user's `gene_symbols`
    genome_prefix: re.Pattern[str]

    @classmethod
    def from_var(cls, var: pd.DataFrame, is_gene: np.ndarray, gene_symbols: str | None = None) -> Self:
        """Collect the names of the rows `is_gene` [features] of `var`. `gene_symbols` is one of its columns."""

        def read_names(values: pd.Series | pd.Index) -> pd.Series:
            names = pd.Series(values.to_numpy(object))[is_gene].dropna().astype(str)
            return names[~names.isin(["", "nan"])]

        def read_columns(normalized_names: tuple[str, ...]) -> list[pd.Series]:
            columns = (var[column] for column in select_columns(var.columns, normalized_names))
            return [read_names(column) for column in columns if not pd.api.types.is_numeric_dtype(column)]

        explicit_symbols = [] if gene_symbols is None else [read_names(var[gene_symbols])]
        stored_genomes = [re.escape(name) for column in read_columns(("genome",)) for name in column.unique()]
        return cls(
            var_names=pd.Series(var.index.astype(str))[is_gene],
            id_columns=read_columns(ID_COLUMNS),
            symbol_columns=explicit_symbols + read_columns(SYMBOL_COLUMNS),
            has_explicit_symbols=gene_symbols is not None,
            genome_prefix=re.compile(rf"^(?:{'|'.join([*stored_genomes, *_GENOME_NAMES])})[_-]+"),
        )

    @property
    def columns(self) -> list[pd.Series]:
        """All names, from the most to the least specific."""
        return [*self.id_columns, self.var_names, *self.symbol_columns]

    def find_symbols(self) -> pd.Series | None:
        """Return the symbols to show with `var_names`, or None if there are none or `var_names` already are symbols."""
        if self.has_explicit_symbols:
            return self.symbol_columns[0]
        for symbols in self.symbol_columns:
            is_id = symbols.str.contains(ENSEMBL_ID)
            is_redundant = self.strip_names(self.var_names[symbols.index]) == self.strip_names(symbols)
            if (~is_id & ~is_redundant).mean() > 0.5:
                return symbols
        return None

    def strip_names(self, names: pd.Series) -> pd.Series:
        """Remove the genome prefix and the Ensembl version from `names`."""

        def strip_name(name: str) -> str:
            match = _DECORATED_ENSEMBL_ID.fullmatch(name) if "ENS" in name else None
            return match[1] if match else self.genome_prefix.sub("", name)

        return pd.Series(list(map(strip_name, names.tolist())), names.index, dtype=str)

    def find_candidates(self, names: pd.Series, *, ignore_case: bool) -> pd.DataFrame:
        """Return the columns `name`, `gene` and `rank`: the genes that each name matches under its strictest rule.

        `name` is a label of the index of `names`, and `rank` is the index of the rule.
        """
        candidates = []
        for rank, (query_keys, gene_keys) in enumerate(self._iter_match_keys(names, ignore_case=ignore_case)):
            queries = pd.DataFrame({"key": query_keys[names.index], "name": names.index})
            genes = pd.DataFrame({"key": gene_keys.array, "gene": gene_keys.index})
            pairs = queries.merge(genes, on="key")[["name", "gene"]].drop_duplicates()
            candidates.append(pairs.assign(rank=rank))
            names = names[~names.index.isin(pairs["name"])]
            if names.empty:
                break
        return pd.concat(candidates, ignore_index=True)

    def match_names(self, names: pd.Series, *, ignore_case: bool = True) -> pd.DataFrame:
        """Return `find_candidates` without the ambiguous names."""
        return self.find_candidates(names, ignore_case=ignore_case).drop_duplicates("name", keep=False)

    def _iter_match_keys(self, names: pd.Series, *, ignore_case: bool) -> Iterator[tuple[pd.Series, pd.Series]]:
        """Yield the keys of `names` and of the genes for each matching rule, from the strictest to the loosest."""
        if self.has_explicit_symbols:
            yield names, self.symbol_columns[0]
        yield names, self.var_names
        all_names = pd.concat(self.columns)
        yield names, all_names
        stripped_queries = self.strip_names(names)
        stripped_names = self.strip_names(all_names)
        yield stripped_queries, stripped_names
        if ignore_case:
            yield stripped_queries.str.upper(), stripped_names.str.upper()


def match_identifiers(
    reference: GeneIdentifiers, query: GeneIdentifiers, n_reference_genes: int, *, ignore_case: bool = True
) -> np.ndarray:
    """Return each reference gene's index in `query`, or `NO_MATCH`. No query gene is matched twice."""
    query_indices = np.full(n_reference_genes, NO_MATCH)
    for names in reference.columns:
        matches = query.match_names(names[query_indices[names.index] == NO_MATCH], ignore_case=ignore_case)
        matches = matches[~matches["gene"].isin(query_indices)]
        is_strictest = matches["rank"] == matches.groupby("gene")["rank"].transform("min")
        matches = matches[is_strictest].drop_duplicates("gene", keep=False)
        query_indices[matches["name"]] = matches["gene"]
    return query_indices


def _normalize_column_name(name: object) -> str:
    """Keep only the letters, in lowercase and without a plural "s": "Gene_Symbols" becomes "genesymbol"."""
    return "".join(filter(str.isalpha, str(name).lower())).removesuffix("s")

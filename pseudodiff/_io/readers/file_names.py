"""Group the Matrix Market files and tables of one directory into samples, by their file names."""

import re
from pathlib import Path

from pseudodiff._errors import InputError
from pseudodiff._io.readers.matrices import SPLICING_LAYERS, MatrixFiles

type Tokens = tuple[str, ...]

KB_PREFIX = "cells_x_genes"
KB_LAYERS = ("mature", "nascent")
KB_SUMS = ("total", "cell", "nucleus")  # sums of the other matrices
# In order of preference. The first is the standard name.
BARCODE_TOKENS = ("barcodes", "barcode", "cells")
FEATURE_TOKENS = ("features", "genes", "feature", "gene")
MATRIX_TOKENS = ("matrix", "counts", "count")
LAYER_PAIRS = (("spliced", "unspliced"), KB_LAYERS)
_MATRIX_FILE = re.compile(r"([^.].*)\.mtx(\.gz)?")
_TABLE_FILE = re.compile(r"([^.].*)\.(tsv|csv|txt)(\.gz)?")
_IGNORED_MATRIX_PREFIXES = ("UniqueAndMult", "umiDedup")  # STARsolo's alternatives to matrix.mtx


def group_matrix_files(directory: Path) -> dict[str, dict[str, MatrixFiles]]:
    """Return the files of each sample in `directory`, by sample name and layer name.

    A file name consists of a role such as "barcodes", optionally a layer name, and other tokens that name the sample.
    """
    files = sorted(file for file in directory.iterdir() if file.is_file())
    tables = {file: _tokenize(match[1]) for file in files if (match := _TABLE_FILE.fullmatch(file.name))}
    matrices: dict[Tokens, dict[str, Path]] = {}
    for file in files:
        match = _MATRIX_FILE.fullmatch(file.name)
        if match and not file.name.startswith(_IGNORED_MATRIX_PREFIXES) and (layer := _get_layer_name(match[1])):
            sample = _remove_tokens(_tokenize(match[1]), (layer, *MATRIX_TOKENS))
            matrices.setdefault(sample, {}).setdefault(layer, file)

    if () in matrices:  # other matrices beside matrix.mtx, such as normalized.mtx, are not samples
        matrices = {(): matrices[()]}
    samples = {}
    for sample, layers in matrices.items():
        samples["_".join(sample)] = {
            layer: _find_tables(tables, sample, layer, layers[layer], is_only_sample=len(matrices) == 1)
            for layer in _select_layers(layers)
        }
    return samples


def _tokenize(stem: str) -> Tokens:
    # A hyphen inside a name such as "WT-1" is kept.
    roles = "|".join((*MATRIX_TOKENS, *BARCODE_TOKENS, *FEATURE_TOKENS, *SPLICING_LAYERS))
    stem = re.sub(rf"-(?=({roles})\b)", "_", stem.replace(KB_PREFIX, "matrix"))
    # GEO prefixes may lack a separator, as in "GSM1matrix.mtx".
    stem = re.sub(r"(matrix|barcodes|features|genes)$", r"_\1", stem)
    return tuple(re.findall(r"[^._]+", stem))


def _remove_tokens(tokens: Tokens, removed: Tokens) -> Tokens:
    return tuple(token for token in tokens if token not in removed)


def _get_layer_name(stem: str) -> str | None:
    """Return the layer that a matrix file holds, "X" for the expression, or `None` for a redundant matrix."""
    tokens = _tokenize(stem)
    if KB_PREFIX in stem and tokens[-1] in KB_SUMS:
        return None
    layer_names = SPLICING_LAYERS + KB_LAYERS if KB_PREFIX in stem else SPLICING_LAYERS
    return next((token for token in tokens if token in layer_names), "X")


def _select_layers(layers: dict[str, Path]) -> list[str]:
    """Return the splicing layers of a sample, or "X" if it has none. Raise `InputError` for an incomplete pair."""
    splicing_layers = [name for name in layers if name != "X"]
    if not splicing_layers or any(set(pair) <= layers.keys() for pair in LAYER_PAIRS):
        return splicing_layers or ["X"]
    pair = KB_LAYERS if layers.keys() & KB_LAYERS else LAYER_PAIRS[0]
    missing_layer = next(name for name in pair if name not in layers)
    raise InputError(f"{layers[splicing_layers[0]]} has no matching {missing_layer}.mtx. Copy it from the same run.")


def _find_tables(
    tables: dict[Path, Tokens], sample: Tokens, layer: str, matrix: Path, *, is_only_sample: bool
) -> MatrixFiles:
    """Find the tables of `matrix`. A table with another prefix is used if it is the only one of its role."""
    found_tables = []
    for role_tokens in (BARCODE_TOKENS, FEATURE_TOKENS):
        matches = _match_tables(tables, role_tokens, sample, layer)
        unmatched = [file for file, tokens in tables.items() if set(role_tokens[:2]) & set(tokens)]
        can_share = is_only_sample or role_tokens == FEATURE_TOKENS  # samples cannot share their cells
        if not (matches or (can_share and len(unmatched) == 1)):
            raise InputError(f"{matrix} has no {role_tokens[0]}.tsv with the same prefix. Copy it from the same run.")
        found_tables.append((matches or unmatched)[0])
    return MatrixFiles(matrix, *found_tables)


def _match_tables(tables: dict[Path, Tokens], role_tokens: Tokens, sample: Tokens, layer: str) -> list[Path]:
    """Return the tables of a role that are named after `sample`. Those also named after `layer` come first."""
    ignored = (*role_tokens, *MATRIX_TOKENS, layer)
    matches = [
        file
        for role in role_tokens
        for file, tokens in tables.items()
        if role in tokens and _remove_tokens(tokens, ignored) == _remove_tokens(sample, ignored)
    ]
    return sorted(matches, key=lambda file: layer not in tables[file])

"""Input files in the formats of other tools give the same pseudotime and names as a plain .h5ad file."""

import gzip
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from scipy.io import mmwrite

import pseudodiff
from pseudodiff import InputError
from pseudodiff._io.readers.formats import read_input
from pseudodiff._io.writers import write_anndata
from pseudodiff.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = ("spliced", "unspliced")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def expected_pseudotime(simulated_once):
    return pseudodiff.tl.pseudotime(simulated_once, n_samples=4, copy=True).obs["pseudotime_mean"]


def run_command(*inputs):
    return main(["run", *inputs, "--n-samples", "4", "-o", "out.h5ad", "--csv", "out.csv"])


def write_barcodes_and_features(adata, directory):
    directory = Path(directory)
    directory.mkdir(parents=True)
    (directory / "barcodes.tsv").write_text("".join(f"{name}\n" for name in adata.obs_names))
    feature_types = adata.var.get("type", ["Gene Expression"] * adata.n_vars)
    with gzip.open(directory / "features.tsv.gz", "wt") as features:
        for name, feature_type in zip(adata.var_names, feature_types, strict=True):
            features.write(f"ID{name}\t{name}\t{feature_type}\n")
    return directory


def write_nf_core(adata):
    directory = write_barcodes_and_features(adata, "Solo.out/Velocyto/velocyto_filtered")
    for name in LAYERS:
        mmwrite(directory / f"{name}.mtx", adata.layers[name].T.astype(int))
    return "Solo.out"


def write_legacy_starsolo(adata):
    spliced, unspliced = (adata.layers[name].toarray().astype(int) for name in LAYERS)
    entries = [
        f"{gene + 1} {cell + 1} {spliced[cell, gene]} {unspliced[cell, gene]} 0\n"
        for cell, gene in np.argwhere(spliced + unspliced)
    ]
    header = f"%%MatrixMarket matrix coordinate integer general\n%\n{adata.n_vars} {adata.n_obs} {len(entries)}\n"
    (write_barcodes_and_features(adata, "Solo.out/Velocyto/raw") / "matrix.mtx").write_text(header + "".join(entries))
    return "Solo.out/Velocyto/raw"


def write_legacy_starsolo_with_empty_droplets(adata):
    write_legacy_starsolo(ad.concat([adata, adata[:9]], keys=["", "empty"], index_unique=""))
    mmwrite(write_barcodes_and_features(adata, "Solo.out/Gene/filtered") / "matrix.mtx", adata.X.T)
    return "Solo.out"


def write_loom(adata, cell_key="barcode", gene_key="target_name"):
    layers = {"": adata.X.T.toarray()} | {name: adata.layers[name].T.toarray() for name in LAYERS}
    gene_attributes = {gene_key: adata.var_names.to_numpy(str)}
    cell_attributes = {cell_key: adata.obs_names.to_numpy(str)}
    pytest.importorskip("loompy").create("in.loom", layers, gene_attributes, cell_attributes)
    return "in.loom"


def write_loom_with_custom_keys(adata):
    return write_loom(adata, "cell_id", "symbol")


def write_seurat_disk(adata):
    adata.raw = ad.AnnData(adata.X, var=pd.DataFrame({"names": adata.var_names}).rename_axis("features"))
    write_anndata(adata, Path("in.h5ad"))
    with h5py.File("in.h5ad", "r+") as file:
        file.move("raw/var/names", "raw/var/_index")
        file["raw/var"].attrs["column-order"] = ["_index"]
    return "in.h5ad"


@pytest.mark.parametrize(
    "write",
    [
        write_nf_core,
        write_legacy_starsolo,
        write_legacy_starsolo_with_empty_droplets,
        write_loom,
        write_loom_with_custom_keys,
        write_seurat_disk,
    ],
)
def test_third_party_formats_give_identical_pseudotime_and_names(write, simulated, expected_pseudotime):
    assert run_command(write(simulated)) == 0
    result = ad.read_h5ad("out.h5ad")
    assert result.obs["pseudotime_mean"].to_dict() == expected_pseudotime.to_dict()
    assert list(result.var_names) == list(simulated.var_names)
    if write is write_seurat_disk:
        assert list(result.raw.var.iloc[:, 0]) == list(simulated.var_names)


def test_truncated_matrix_raises(simulated):
    file = Path(write_legacy_starsolo(simulated), "matrix.mtx")
    file.write_text(file.read_text()[:-500])
    with pytest.raises(InputError, match="incomplete"):
        read_input(file.parent)


def write_cell_ranger_directory(adata):
    mmwrite(
        write_barcodes_and_features(adata, "A/outs/filtered_feature_bc_matrix") / "matrix.mtx", adata.X.T.astype(int)
    )
    return "A"


def write_cell_ranger_h5(adata, version=3):
    names = adata.var_names.to_numpy("S")
    arrays = {key: getattr(adata.X, key).astype(int) for key in ("data", "indices", "indptr")}
    arrays |= {"shape": adata.shape[::-1], "barcodes": adata.obs_names.to_numpy("S")}
    gene_ids = np.char.add(b"ID", names)
    if version == 3:
        group = "matrix"
        feature_types = adata.var["type"].to_numpy("S")
        arrays |= {"features/id": gene_ids, "features/name": names, "features/feature_type": feature_types}
    else:
        group = "mm10"
        arrays |= {"genes": gene_ids, "gene_names": names}
    with h5py.File("in.h5", "w") as file:
        for key, values in arrays.items():
            file[f"{group}/{key}"] = values
    return "in.h5"


def write_cell_ranger_v2_h5(adata):
    return write_cell_ranger_h5(adata[:, :-3].copy(), version=2)


@pytest.mark.parametrize("write", [write_cell_ranger_directory, write_cell_ranger_h5, write_cell_ranger_v2_h5])
def test_cell_ranger_reader_drops_antibody_features(write, simulated):
    simulated.var["type"] = ["Gene Expression"] * 97 + ["Antibody Capture"] * 3
    loaded = read_input(Path(write(simulated)))
    pd.testing.assert_frame_equal(loaded.to_df(), simulated[:, :-3].to_df(), check_dtype=False)
    assert list(loaded.var["gene_ids"]) == [f"ID{name}" for name in loaded.var_names]


def test_multiple_inputs_are_concatenated_as_samples(simulated, expected_pseudotime):
    write_anndata(simulated[:120].copy(), Path("day.1.h5ad"))
    write_anndata(simulated[120:, ::-1].copy(), Path("day.2.zarr"))
    assert run_command("day.1.h5ad", "day.2.zarr") == 0
    obs = ad.read_h5ad("out.h5ad").obs
    assert list(obs["sample"]) == ["day.1"] * 120 + ["day.2"] * 180
    assert obs["pseudotime_mean"].to_dict() == expected_pseudotime.to_dict()


def test_concatenation_keeps_all_obs_columns_and_overwrites_no_input(simulated):
    first = simulated[:120].copy()
    second = simulated[120:].copy()
    second.obs = second.obs[[]].assign(flag=True)
    first.write_h5ad("a.h5ad")
    second.write_h5ad("b.h5ad")
    assert main(["run", "a.h5ad", "b.h5ad", "-o", "a.h5ad", "--force"]) == 2
    assert run_command("a.h5ad", "b.h5ad") == 0
    obs = ad.read_h5ad("out.h5ad").obs
    assert obs[["clusters", "true_time", "flag"]].count().tolist() == [120, 120, 180]


def test_concatenation_handles_duplicate_barcodes_and_partial_gene_overlap(simulated, caplog):
    paths = [Path(name, "outs/counts.h5ad") for name in ("wild", "mutant", "other")]
    without_common_genes = ad.AnnData(simulated.X)
    for path, sample in zip(paths, (simulated, simulated[:, 10:].copy(), without_common_genes), strict=True):
        path.parent.mkdir(parents=True)
        write_anndata(sample, path)
    merged = pseudodiff.read(*paths[:2])
    assert merged.shape == (600, 90)
    assert "dropping 10" in caplog.text
    assert list(merged.obs_names[::300]) == ["cell_0-wild", "cell_0-mutant"]
    for inputs, message in ((paths, "share no gene"), (paths[:1] * 2, "given more than once")):
        with pytest.raises(InputError, match=message):
            pseudodiff.read(*inputs)


def write_chunked_store(adata, chunk_size, zarr_format=2, shard_size=None):
    """Write in.zarr with the unspliced layer in chunks of `chunk_size`. Zarr omits the all-zero chunks."""
    with ad.settings.override(allow_write_nullable_strings=True):
        store = zarr.open_group("in.zarr", mode="w", zarr_format=zarr_format)
        ad.io.write_elem(store, "/", adata)
        layout = {"chunks": (chunk_size,), "shards": shard_size and (shard_size,)}
        ad.io.write_elem(store["layers"], "unspliced", adata.layers["unspliced"], dataset_kwargs=layout)
    return store


@pytest.mark.parametrize(
    ("chunk", "zarr_format", "shard_size"),
    [
        ("data/1", 2, None),
        ("indices/c/2", 3, None),
        ("data/c/0", 3, 6000),
        ("indptr/0", 2, None),
        ("indptr/1", 2, None),
    ],
)
def test_zarr_store_with_missing_chunk_raises(chunk, zarr_format, shard_size, simulated, capsys):
    store = write_chunked_store(simulated, 200 if "indptr" in chunk else 3000, zarr_format, shard_size)
    Path("in.zarr/layers/unspliced", chunk).unlink()
    assert run_command("in.zarr") == 2
    assert "is incomplete" in capsys.readouterr().err
    assert not Path("out.h5ad").exists()
    pytest.importorskip("dask")
    for read in (ad.io.sparse_dataset, ad.experimental.read_elem_lazy):
        simulated.layers["unspliced"] = read(store["layers/unspliced"])
        with pytest.raises(InputError, match="is incomplete"):
            pseudodiff.tl.pseudotime(simulated)


def test_omitted_zero_chunks_are_not_reported_missing(simulated):
    values = simulated.layers["unspliced"].toarray()
    values[:250] = 0
    values[250:] = np.arange(100) < 40
    values[-1] = np.arange(100) < 1  # the last index is 0, and is the only element of its chunk
    simulated.layers["unspliced"] = sp.csr_matrix(values)
    write_chunked_store(simulated, 245)
    assert not any(Path("in.zarr/layers/unspliced", chunk).exists() for chunk in ("indptr/0", "indices/8"))
    np.testing.assert_array_equal(read_input(Path("in.zarr")).layers["unspliced"].toarray(), values)


@pytest.mark.parametrize("lazy_threshold", [0, 10**9])
@pytest.mark.parametrize("name", ["in.h5ad", "in.zarr"])
def test_keys_with_slash_round_trip(name, lazy_threshold, simulated, monkeypatch):
    monkeypatch.setattr("pseudodiff._io.readers.formats.LAZY_READ_THRESHOLD_BYTES", lazy_threshold)
    simulated.obs["G2/M"] = np.arange(simulated.n_obs)
    simulated.var.index.name = "gene/symbol"
    simulated.obsm["u/s"] = np.ones((simulated.n_obs, 2))
    simulated.layers["u/s"] = simulated.X * 2
    (simulated.write_zarr if name == "in.zarr" else simulated.write_h5ad)(name, compat="0.14")
    assert run_command(name) == 0
    saved = ad.read_h5ad("out.h5ad")
    assert saved.obs["G2/M"].tolist() == list(range(simulated.n_obs))
    assert saved.var.index.name == "gene/symbol"
    assert saved.obsm["u/s"].all()
    assert (saved.layers["u/s"] != saved.X * 2).nnz == 0


def test_written_store_with_explicit_zeros_is_complete(simulated):
    simulated.layers["ambiguous"] = simulated.X * 0
    write_anndata(simulated, Path("in.zarr"))
    assert read_input(Path("in.zarr")).layers["ambiguous"].nnz == simulated.X.nnz


@pytest.mark.parametrize(("attribute", "value"), [("indptr", 0), ("indices", 10**6), ("indices", -1)])
def test_corrupt_sparse_indices_in_memory_raise(simulated, attribute, value):
    getattr(simulated.layers["unspliced"], attribute)[100:200] = value
    with pytest.raises(InputError, match="is damaged"):
        pseudodiff.tl.pseudotime(simulated)


def test_expression_only_input_from_layer_or_cell_ranger(simulated, capsys):
    root_cell = simulated.obs["true_time"].idxmin()
    expected = pseudodiff.tl.pseudotime(simulated, layer="spliced", root=root_cell, n_samples=4, copy=True)
    simulated.var["type"] = "Gene Expression"
    write_anndata(simulated, Path("in.h5ad"))
    assert run_command(write_cell_ranger_h5(simulated)) == 2
    assert "as in pseudodiff run INPUT --root '" in capsys.readouterr().err
    for options, matrix in ((["in.h5"], "X"), (["in.h5ad", "--layer", "spliced"], "spliced")):
        assert run_command(*options, "--root", root_cell, "--figure", "out.png", "--force") == 0
        assert f"by the expression in {matrix} alone" in capsys.readouterr().out
        np.testing.assert_allclose(ad.read_h5ad("out.h5ad").obs["pseudotime_mean"], expected.obs["pseudotime_mean"])
    assert main(["train", "in.h5ad", "-o", "custom.safetensors", "--layer", "missing"]) == 2
    assert "No layer 'missing'" in capsys.readouterr().err

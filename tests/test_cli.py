"""The `pseudodiff` command: input formats, outputs, errors and atomic writes."""

import gzip
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy.io import mmwrite

import pseudodiff
from pseudodiff._files import write_outputs
from pseudodiff._io.readers import formats
from pseudodiff.cli.arguments import build_parser
from pseudodiff.cli.main import main
from pseudodiff.cli.tables import escape_spreadsheet_text

pytestmark = pytest.mark.filterwarnings("ignore:.*[Zz]arr")
LAYERS = ("spliced", "unspliced")
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="requires signals and resource limits")


@pytest.fixture(autouse=True)
def working_directory(simulated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ad.settings.override(allow_write_nullable_strings=True):
        simulated.write_h5ad("in.h5ad")
        yield


@pytest.fixture(scope="module")
def expected_pseudotime(simulated_once):
    return pseudodiff.tl.pseudotime(simulated_once, n_samples=4, copy=True).obs["pseudotime_mean"]


def run_command(command):
    return main(["run", "--n-samples", "4", *command.split()])


def read_file_contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def write_starsolo(adata, directory):
    directory.mkdir(parents=True)
    for name in LAYERS:
        mmwrite(directory / f"{name}.mtx", adata.layers[name].T.astype(int))
    (directory / "barcodes.tsv").write_text("".join(f"{name}\n" for name in adata.obs_names))
    with gzip.open(directory / "features.tsv.gz", "wt") as features:
        features.writelines(f"ID{index}\t{name}\tGene Expression\n" for index, name in enumerate(adata.var_names))


def test_help_imports_no_numerical_library():
    loaded_libraries = "{'torch', 'numpy', 'anndata', 'pandas'} & set(sys.modules)"
    code = f"import sys, pseudodiff.cli.main as cli; print(cli.build_parser().format_help(), {loaded_libraries})"
    output = run_python(code).stdout
    assert "demo" in output
    assert output.endswith("set()\n")


def test_run_command_does_not_import_matplotlib():
    code = "import sys, pseudodiff.cli.run, pseudodiff.tl; print('matplotlib' in sys.modules)"
    assert run_python(code).stdout == "False\n"


@pytest.mark.parametrize("source", ["in.h5ad", "in.zarr", "in.loom", "Solo.out", "Solo.out/Velocyto"])
@pytest.mark.filterwarnings("ignore")
def test_input_formats_give_identical_pseudotime(source, simulated, expected_pseudotime):
    if source == "in.zarr":
        simulated.write_zarr(source)
    elif source == "in.loom":
        layers = {"": simulated.X.T.toarray()} | {name: simulated.layers[name].T.toarray() for name in LAYERS}
        gene_attributes = {"Gene": simulated.var_names.to_numpy(str)}
        cell_attributes = {"CellID": simulated.obs_names.to_numpy(str)}
        pytest.importorskip("loompy").create(source, layers, gene_attributes, cell_attributes)
    elif source != "in.h5ad":
        write_starsolo(simulated, Path("Solo.out/Velocyto/filtered"))
    assert run_command(f"{source} -o out.h5ad") == 0
    result = ad.read_h5ad("out.h5ad")
    assert result.obs["pseudotime_mean"].to_dict() == expected_pseudotime.to_dict()
    assert list(result.var_names) == list(simulated.var_names)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_large_input_is_read_lazily_and_overwritten_in_place(suffix, simulated, expected_pseudotime, monkeypatch):
    pytest.importorskip("dask")
    monkeypatch.setattr(formats, "LAZY_READ_THRESHOLD_BYTES", 0)
    simulated.raw = simulated
    simulated.uns["note"] = "kept"
    getattr(simulated, f"write_{suffix}")(f"large.{suffix}")
    assert hasattr(formats.read_input(Path(f"large.{suffix}")).layers["spliced"], "compute")
    assert run_command(f"large.{suffix} -o large.{suffix} --force") == 0
    result = getattr(ad, f"read_{suffix}")(f"large.{suffix}")
    np.testing.assert_array_equal(result.obs["pseudotime_mean"], expected_pseudotime)
    assert (result.raw.X != simulated.X).nnz == (result.layers["spliced"] != simulated.X).nnz == 0
    assert result.uns["note"] == "kept"
    assert {path.name for path in Path().iterdir()} == {"in.h5ad", f"large.{suffix}"}


@pytest.mark.filterwarnings("ignore:.*names are not unique")
def test_run_options_match_python_api_in_csv_and_figure(simulated):
    simulated.obs_names = ["=1+1", "Zelle ü, 1", *simulated.obs_names[2:]]
    simulated.var_names = ["same"] * simulated.n_vars
    simulated.obs["keep"] = np.arange(300) != 5
    simulated.write_h5ad("in.h5ad")
    options = "--mask-obs keep --mask-var dynamic --time-key clusters --key-added t --seed 3 --n-samples 4"
    selections = ["--root", "clusters=Stage 1", "--terminal", "clusters=Stage 4", "--terminal", "clusters=Stage 5"]
    assert main(["run", "in.h5ad", "--csv", "t.csv", "--figure", "t.png", *options.split(), *selections]) == 0

    conditioning = {
        "root": {"clusters": "Stage 1"},
        "terminal": {"clusters": ["Stage 4", "Stage 5"]},
        "time_key": "clusters",
    }
    pseudodiff.tl.pseudotime(simulated, **conditioning, mask_obs="keep", mask_var="dynamic", rng=3, n_samples=4)
    table = pd.read_csv("t.csv", index_col="cell")
    assert list(table.index[:3]) == ["'=1+1", "Zelle ü, 1", "cell_2"]
    np.testing.assert_allclose(table[["t_mean", "t_var"]], simulated.obs[["pseudotime_mean", "pseudotime_var"]])
    assert imread("t.png").std() > 0.05


def test_spreadsheet_escaping_applies_only_to_ambiguous_text():
    for name in ["=A1", "+1", "-x", "@SUM(1)", "007", "1E5", "3-1", "1.10", "SEPT2", "1-Mar", "TRUE", "1" * 16, "'a"]:
        assert escape_spreadsheet_text(name) == f"'{name}"
    for name in ["AAACCTG-1", "0", "42", "10X_1:AAC", "marrow_1", "E12"]:
        assert escape_spreadsheet_text(name) == name


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("missing.h5ad -o out.h5ad", "does not exist"),
        ("truncated.h5ad -o out.h5ad", "Cannot read truncated.h5ad"),
        ("notes/a.txt -o out.h5ad", "The supported formats are"),
        ("notes -o out.h5ad", "STARsolo"),
        ("solo -o out.h5ad", "lists 1 cells and features.tsv.gz lists 100"),
        ("in.h5ad", "No output is specified"),
        ("in.h5ad -o in.h5ad", "--force"),
        ("in.h5ad -o out.txt", "must end in .h5ad or .zarr"),
        ("in.h5ad -o missing/out.h5ad", "does not exist"),
        ("in.h5ad -o notes.zarr --force", "never replaced"),
        ("in.h5ad -o out.h5ad --root clusters=Ductal", "'Stage 1'"),
        ("in.h5ad -o out.h5ad --spliced exons", "No layer 'exons'"),
        ("solo -o out.h5ad --scheduler tcp://127.0.0.1:1", "needs an .h5ad or .zarr"),
    ],
)
def test_invalid_input_prints_one_line_and_modifies_no_file(command, message, simulated, capsys):
    Path("truncated.h5ad").write_bytes(Path("in.h5ad").read_bytes()[:5000])
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("user data")
    shutil.copytree("notes", "notes.zarr")
    write_starsolo(simulated, Path("solo"))
    Path("solo/barcodes.tsv").write_text("AAAC\n")
    original_files = read_file_contents()
    assert run_command(command) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert read_file_contents() == original_files


@requires_posix
@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
def test_full_disk_preserves_existing_outputs(output):
    assert run_command(f"in.h5ad -o {output} --csv out.csv") == 0
    original_files = read_file_contents()
    set_limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    command = f"run in.h5ad -o {output} --csv out.csv --force --seed 1".split()
    process = run_python(
        "import sys; sys.dont_write_bytecode = True; import pseudodiff.cli.main as cli\n"
        f"{set_limit}; exit(cli.main({command}))"
    )
    assert process.returncode == 1
    assert f"Could not write {output}" in process.stderr.splitlines()[-1]
    assert read_file_contents() == original_files


@requires_posix
def test_sigkill_during_write_preserves_existing_output():
    Path("out.csv").write_text("previous content")
    process = run_python(
        "import os, pathlib; from pseudodiff._files import write_outputs\n"
        "write = lambda path: (path.write_text('partial'), os.kill(os.getpid(), 9))\n"
        "write_outputs({pathlib.Path('out.csv'): write}, force=True)"
    )
    assert process.returncode == -signal.SIGKILL
    assert Path("out.csv").read_text() == "previous content"


def test_failed_writer_prevents_all_outputs():
    def raise_disk_full(path):
        raise OSError("no space")

    with pytest.raises(OSError, match="changed no file"):
        write_outputs({Path("a.csv"): lambda path: path.write_text("a"), Path("b.png"): raise_disk_full}, force=False)
    assert [path.name for path in Path().iterdir()] == ["in.h5ad"]


def test_demo_reports_accuracy_and_writes_figure(capsys):
    assert main(["demo"]) == 0
    assert float(capsys.readouterr().out.split("true pseudotime: ")[1].split()[0]) > 0.9
    assert imread("demo.png").std() > 0.05


@pytest.mark.parametrize("kind", ["joint", "gene", "lineage"])
def test_train_accepts_each_model_kind(kind):
    assert build_parser().parse_args(["train", "-o", "custom.safetensors", "--kind", kind]).kind == kind


def test_train_from_scratch_with_prior_file(capsys):
    command = ["train", "-o", "custom.safetensors", "--from-scratch", "--steps", "2", "--prior", "prior.json"]
    for text, message in [("{", "as JSON"), ("[]", "one JSON object"), ('{"dept": 1}', "no setting 'dept'")]:
        Path("prior.json").write_text(text)
        assert main(command) == 2
        assert message in capsys.readouterr().err
    Path("prior.json").write_text('{"n_cells": [40, 50], "n_genes": [20, 30]}')
    assert main(command) == 0
    assert pseudodiff.Model.load("custom.safetensors").parent is None
    assert run_command("in.h5ad -o out.h5ad --model custom.safetensors") == 0
    assert ad.read_h5ad("out.h5ad").uns["pseudotime"]["model_name"] == "custom"


def test_tree_options_constrain_tree(capsys):
    command = ["run", "in.h5ad", "-o", "out.h5ad", "--n-samples", "4", "--groupby", "clusters"]
    command += ["--edges", "Stage 1", "Stage 3", "--terminal-states", "Stage 4", "--terminal-states", "Stage 5"]
    assert main([*command, "--forbidden-edges", "Stage 1", "Stage 3"]) == 2
    assert "in --edges is also in --forbidden-edges" in capsys.readouterr().err
    assert main([*command, "--forbidden-edges", "Stage 3", "Stage 5"]) == 0
    result = ad.read_h5ad("out.h5ad")
    parents = pseudodiff.get.tree(result).set_index("child")["parent"]
    assert parents["Stage 3"] == "Stage 1"
    assert parents["Stage 5"] not in ("Stage 3", "Stage 4")
    assert {"Stage 4", "Stage 5"} <= set(pseudodiff.get.fates(result))

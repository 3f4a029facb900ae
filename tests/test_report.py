"""Tests of the report and its tables, from the command line and from Python, on a simulated knockout experiment."""

import logging
from base64 import b64decode
from io import BytesIO
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from assertions import assert_adata_equal
from bs4 import BeautifulSoup

import pseudodiff
from pseudodiff._report import page as page_module
from pseudodiff.cli import run as run_module
from pseudodiff.cli.main import main

N_CELLS = 720
N_GENES = 120
# Labels that a browser, mathtext or a spreadsheet would interpret unless they are escaped.
MARKUP_LABEL = "<script>$a_{</script>"
FORMULA_LABEL = "=1+1"
TARGET_GENE = "SEPT2"
DESIGN = {"condition": "genotype", "control": "wild", "sample_key": "mouse"}
DESIGN_OPTIONS = "--groupby type --condition genotype --control wild --sample-key mouse"


def simulate_bifurcation():
    """Simulate stem cells that differentiate into MARKUP_LABEL or FORMULA_LABEL.

    TARGET_GENE is constant along pseudotime, and 4-fold lower in the knockout.
    """
    rng = np.random.default_rng(0)
    pseudotime = rng.random(N_CELLS)
    fate = rng.choice([MARKUP_LABEL, FORMULA_LABEL], N_CELLS)
    mouse = np.arange(N_CELLS) % 6
    is_knockout = mouse >= 3
    program = np.resize(["constant", "shared", "shared", MARKUP_LABEL, FORMULA_LABEL], N_GENES)
    peak_time = np.where(program == "shared", rng.uniform(-0.1, 0.9, N_GENES), rng.uniform(0.8, 1.1, N_GENES))
    constant_mean = np.where(is_knockout[:, None] & (np.arange(N_GENES) == 0), 2.5, 10)
    is_expressed = (program == "shared") | (program == fate[:, None])

    def sample_counts(lead, scale):
        pulse = np.exp(-0.5 * ((pseudotime[:, None] + lead - peak_time) / 0.17) ** 2) * is_expressed
        mean = np.where(program == "constant", constant_mean, 0.5 + 20 * pulse)
        return rng.poisson(scale * mean).astype(np.float32)

    obs = {
        "type": np.select([pseudotime < 0.3, pseudotime < 0.65], ["Stem", "Middle"], fate),
        "true_time": pseudotime,
        "mouse": mouse,
        "genotype": np.where(is_knockout, "<b>ko</b>", "wild"),
        "single_category": "same",
    }
    return ad.AnnData(
        obs=pd.DataFrame(obs).rename(index="cell_{}".format),
        var=pd.DataFrame({"program": program}, [TARGET_GENE, *(f"<i>g{i}" for i in range(1, N_GENES))]),
        layers={"spliced": sample_counts(0, 1), "unspliced": sample_counts(0.08, 0.4)},
        obsm={"X_umap": np.c_[pseudotime, (pseudotime - 0.5).clip(0) * np.where(fate == MARKUP_LABEL, 1, -1)]},
    )


def run_command(working_directory, arguments):
    """Run `pseudodiff run` with `arguments`, and return its exit code."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(working_directory)
        return main(["run", *arguments.split()])


def read_page(path):
    return BeautifulSoup(Path(path).read_bytes(), "html.parser")


def get_section_text(page, section_id):
    return " ".join(page.find(id=section_id).get_text().split())


def get_first_column(table):
    return [row.td.get_text() for row in table.tbody.find_all("tr")]


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A directory with the input and the outputs of one complete run."""
    directory = tmp_path_factory.mktemp("report")
    with ad.settings.override(allow_write_nullable_strings=True):
        simulate_bifurcation().write_h5ad(directory / "in.h5ad")
    (directory / "sets.gmt").write_text("\t".join([MARKUP_LABEL, "", *(f"<i>g{i}" for i in range(3, N_GENES, 5))]))
    output_options = "-o out.h5ad --csv cells.csv --tables all --report all/page.html --gene-sets sets.gmt"
    assert run_command(directory, f"in.h5ad {output_options} {DESIGN_OPTIONS} --n-samples 20") == 0
    return directory


@pytest.fixture
def adata(run_directory):
    """The output of the run."""
    return ad.read_h5ad(run_directory / "out.h5ad")


@pytest.fixture
def render_without_figures(tmp_path, monkeypatch):
    """A function that writes and parses a report. It skips the figures, which dominate the run time."""
    no_figures = dict.fromkeys(["direction", "embedding", "tree", "compare", "real_time"])
    monkeypatch.setattr(page_module, "draw_figures", lambda *_: no_figures)

    def render_page(adata, **options):
        pseudodiff.report(adata, tmp_path / "page.html", overwrite=True, **options)
        return read_page(tmp_path / "page.html")

    return render_page


def test_report_and_tables_contain_modules_and_gene_sets(run_directory, adata):
    section = read_page(run_directory / "all/page.html").find(id="programs")
    assert len(section.find_all("img")) == 4
    assert [cell.get_text() for cell in section.table.tbody.tr.find_all("td")][:3] == [*[MARKUP_LABEL] * 2, "increases"]
    gene_sets = pd.read_csv(run_directory / "all/gene_sets.csv")
    assert gene_sets.loc[0, ["lineage", "n_genes"]].tolist() == [MARKUP_LABEL, N_GENES // 5]
    modules = pd.read_csv(run_directory / "all/modules.csv", index_col="gene")["module"]
    modules_by_program = modules.groupby(adata.var["program"], observed=True).agg(set)
    assert modules_by_program[MARKUP_LABEL].isdisjoint(modules_by_program[FORMULA_LABEL])


def test_report_recovers_simulated_ground_truth(run_directory, adata):
    page = read_page(run_directory / "all/page.html")
    expected_sections = [
        "diagnostics",
        "evidence",
        "embedding",
        "tree",
        "groups",
        "genes",
        "programs",
        "contrast",
        "methods",
    ]
    assert [section["id"] for section in page.find_all("section")] == expected_sections
    diagnostics = get_section_text(page, "diagnostics")
    assert diagnostics.startswith("The pseudotime passes the model's checks")
    assert "earliest group is Stem" in diagnostics
    assert "mature RNA): strongly supports" in get_section_text(page, "evidence")

    groups = get_first_column(page.find(id="groups").table)
    assert groups[:2] == ["Stem", "Middle"]
    assert set(groups[2:]) == {MARKUP_LABEL, FORMULA_LABEL}
    driver_table = page.find(id="genes").find_all("table")[1]
    for row in driver_table.tbody.find_all("tr"):
        lineage, against, genes, _ = (cell.get_text() for cell in row.find_all("td"))
        assert {lineage, against} == {MARKUP_LABEL, FORMULA_LABEL}
        assert set(adata.var["program"][genes.split(", ")]) == {lineage}

    assert "<b>ko</b> vs. wild" in get_section_text(page, "contrast")
    assert get_first_column(page.find(id="contrast").find_all("table")[-1])[0] == TARGET_GENE
    methods = get_section_text(page, "methods")
    for expected in (adata.uns["pseudotime"]["model_hash"], pseudodiff.__version__, "n_samples=20", DESIGN_OPTIONS):
        assert expected in methods


def test_report_is_self_contained_and_escapes_labels(run_directory):
    page = read_page(run_directory / "all/page.html")
    assert not page.find_all(["script", "link", "a", "b", "i", "iframe"])
    assert "url(" not in page.style.string
    images = [image["src"].removeprefix("data:image/png;base64,") for image in page.find_all(src=True)]
    assert len(images) == 9
    assert all(plt.imread(BytesIO(b64decode(image, validate=True))).std() > 0.05 for image in images)


def test_csv_tables_match_tool_results_and_escape_formulas(run_directory, adata):
    tables = {path.stem: pd.read_csv(path, index_col=0) for path in (run_directory / "all").glob("*.csv")}
    contrast_names = {f"contrast_{name}" for name in ("time", "abundance", "fates", "genes")}
    gene_table_names = {"genes", "drivers", "modules", "gene_sets"}
    assert set(tables) == {"tree", "fates", "groups", "replicates", *gene_table_names, *contrast_names}
    assert not any(table.empty for table in tables.values())
    escaped_formula = f"'{FORMULA_LABEL}"
    assert set(tables["fates"]) == set(tables["drivers"]["lineage"]) == {MARKUP_LABEL, escaped_formula}
    assert (tables["drivers"]["against"] != tables["drivers"]["lineage"]).all()
    assert tables["tree"]["parent"].to_dict() == {"Middle": "Stem", MARKUP_LABEL: "Middle", escaped_formula: "Middle"}

    fate_column = f"fate_{MARKUP_LABEL}"
    fate_probability = pseudodiff.get.fates(adata)[MARKUP_LABEL]
    np.testing.assert_allclose(pd.read_csv(run_directory / "cells.csv")[fate_column], fate_probability, atol=1e-6)
    stem_cells = adata.obs.assign(fate=fate_probability).query("type == 'Stem'")
    expected_row = [len(stem_cells), stem_cells["pseudotime_mean"].median(), stem_cells["fate"].mean()]
    assert tables["groups"].loc["Stem", ["n_cells", "time_median", fate_column]].tolist() == pytest.approx(expected_row)

    top_gene = tables["contrast_genes"].iloc[0]
    assert (top_gene.name, top_gene["control"]) == (f"'{TARGET_GENE}", "wild")
    assert top_gene["log_fold_change"] == pytest.approx(-2, abs=0.4)


def test_report_preserves_adata_and_existing_file(adata, tmp_path, render_without_figures):
    original = adata.copy()
    path = tmp_path / "page.html"
    path.write_text("existing content")
    with pytest.raises(pseudodiff.InputError, match="overwrite=True"):
        pseudodiff.report(adata, path)
    for options in ({"groupby": "absent"}, {"basis": "tsne"}, {"control": "wild"}, DESIGN | {"control": "absent"}):
        with pytest.raises(pseudodiff.InputError):
            pseudodiff.report(adata, path, overwrite=True, **options)
    assert path.read_text() == "existing content"

    page = render_without_figures(adata, title=MARKUP_LABEL)
    assert page.h1.get_text() == MARKUP_LABEL
    assert get_first_column(page.find(id="groups").table)[0] == "Stem"
    assert_adata_equal(adata, original)


def test_report_computes_missing_embedding(adata, tmp_path):
    del adata.obsm["X_umap"]
    pseudodiff.report(adata, tmp_path / "page.html")
    page = read_page(tmp_path / "page.html")
    assert len(page.find(id="embedding").find_all("img")) == 1
    assert len(page.find(id="tree").find_all("img")) == 2
    assert "X_pca" not in adata.obsm


def test_report_omits_analyses_without_trajectory(adata, tmp_path):
    adata.uns["pseudotime"]["trajectory_support"] = 0.2
    del adata.obsm["X_umap"]
    pseudodiff.report(adata, tmp_path / "page.html", **DESIGN)
    page = read_page(tmp_path / "page.html")
    diagnostics = get_section_text(page, "diagnostics")
    assert diagnostics.startswith("Do not rely")
    assert "20%" in diagnostics
    assert "no embedding" in get_section_text(page, "embedding")
    assert not page.find_all(["table", "img"])


def test_low_direction_confidence_is_reported_first_and_logged_once(adata, render_without_figures, caplog):
    adata.uns["pseudotime"]["direction_confidence"] = 0.897
    with caplog.at_level(logging.WARNING, "pseudodiff"):
        diagnostics = get_section_text(render_without_figures(adata), "diagnostics")
    assert diagnostics.startswith("Use this pseudotime with caution")
    assert "reversed" in diagnostics
    assert "89%" in diagnostics
    assert len(caplog.records) == 1


def test_contrast_without_replicates_is_not_tested(adata, render_without_figures):
    contrast = get_section_text(render_without_figures(adata, condition="genotype"), "contrast")
    assert "Nothing was tested" in contrast
    assert TARGET_GENE in contrast.partition("(untested)")[2]


def test_report_without_unspliced_counts_or_lineages(adata, tmp_path):
    pseudodiff.tl.pseudotime(adata, layer="spliced", root={"type": "Stem"}, n_samples=10)
    pseudodiff.report(adata, tmp_path / "page.html")
    page = read_page(tmp_path / "page.html")
    diagnostics = get_section_text(page, "diagnostics")
    assert "the direction comes from the root cells" in diagnostics
    assert "spliced" not in diagnostics + get_section_text(page, "evidence")
    assert "tl.lineages" in get_section_text(page, "tree")
    assert not plt.get_fignums()


def test_reference_mapping_reports_novel_cells(run_directory, adata, tmp_path, capsys):
    query = simulate_bifurcation()[:200].copy()
    for layer in query.layers.values():
        layer[:20] = np.random.default_rng(0).permutation(layer[:20].T).T  # permuted genes make 20 novel cells
    with ad.settings.override(allow_write_nullable_strings=True):
        query.write_h5ad(tmp_path / "new.h5ad")
    (tmp_path / "ref.h5ad").write_bytes((run_directory / "out.h5ad").read_bytes())
    assert run_command(tmp_path, "new.h5ad --reference ref.h5ad --groupby type --csv new.csv --report new.html") == 0

    table = pd.read_csv(tmp_path / "new.csv", index_col=0)
    n_novel = (table["pseudotime_novelty"] > 0.5).sum()
    assert 15 <= n_novel <= 30
    assert f"{n_novel} are novel" in capsys.readouterr().out
    assert f"{n_novel} of 200 cells" in get_section_text(read_page(tmp_path / "new.html"), "diagnostics")
    unmodified_cells = table[20:]
    assert (unmodified_cells["pseudotime_mean"] - adata.obs["pseudotime_mean"]).abs().mean() < 0.05
    assert unmodified_cells[f"fate_{MARKUP_LABEL}"].corr(pseudodiff.get.fates(adata)[MARKUP_LABEL]) > 0.8


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("--tables new --groupby absent", "column 'absent'"),
        ("--tables new --groupby true_time", "group labels"),
        ("--tables new --condition single_category", "two conditions"),
        ("--tables new --condition genotype --control WT", "'wild'"),
        ("--tables new --condition genotype --sample-key absent", "column 'absent'"),
        ("--tables new --control wild", "with --condition"),
        ("--csv new.csv --condition genotype", "--tables or --report"),
        ("--csv new.csv --gene-sets sets.gmt", "--tables or --report"),
        ("--tables new --gene-sets absent.gmt", "--gene-sets cannot be read"),
        ("--tables all", "--force"),
        ("--tables cells.csv --force", "names a file"),
        ("--tables absent/new", "does not exist"),
        ("--tables new --csv new/fates.csv", "another of the outputs"),
        ("--report all/page.html", "--force"),
        ("--report new.pdf", "must end in .html"),
        ("--csv new.csv --reference in.h5ad", "no pseudotime"),
        ("--csv new.csv --reference out.h5ad --root type=Stem", "--root cannot be combined with --reference"),
        ("-o out.h5ad --force --reference out.h5ad", "also the reference"),
    ],
)
def test_invalid_options_fail_before_inference(options, expected_message, run_directory, capsys, monkeypatch):
    monkeypatch.setattr(run_module, "_infer_pseudotime", lambda *_: pytest.fail("inference was started"))
    original_times = get_modification_times(run_directory)
    assert run_command(run_directory, f"in.h5ad {options}") == 2
    assert expected_message in capsys.readouterr().err
    assert get_modification_times(run_directory) == original_times


def test_failed_table_write_leaves_no_output(adata, tmp_path, monkeypatch):
    def write_csv_or_fail(table, path):
        if path.name == "genes.csv":
            raise OSError("no space")
        path.write_text("placeholder")

    monkeypatch.setattr("pseudodiff.cli.outputs.write_csv", write_csv_or_fail)
    monkeypatch.setattr(run_module, "read_samples", lambda *_, **__: {"in": adata})
    monkeypatch.setattr(run_module, "_infer_pseudotime", lambda *_: None)
    assert run_command(tmp_path, "in.h5ad -o out.h5ad --groupby type --tables new") == 1
    assert not any(tmp_path.iterdir())

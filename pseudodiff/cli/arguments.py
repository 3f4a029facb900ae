"""The argument parser of the `pseudodiff` command."""

import argparse
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from pseudodiff import __version__
from pseudodiff._io.readers import SUPPORTED_FORMATS

AddArgument = Callable[..., object]

MODEL_KINDS = ("joint", "gene", "lineage")
LABEL_OPTIONS = ("--control", "--root", "--terminal", "--terminal-states")
SHORT_OPTIONS = ("-f", "-h", "-o")


class _SingleLineErrorParser(argparse.ArgumentParser):
    """A parser that reports an error without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def attach_label_values(argv: Sequence[str]) -> list[str]:
    """Rewrite `--control -/-` as `--control=-/-`, because argparse parses a leading hyphen as an option."""
    tokens: list[str] = []
    for token in argv:
        is_option = token.startswith("--") or token in SHORT_OPTIONS
        if tokens and tokens[-1] in LABEL_OPTIONS and not is_option:
            tokens[-1] += f"={token}"
        else:
            tokens.append(token)
    return tokens


def build_parser() -> argparse.ArgumentParser:
    """Build the parser, with one subparser per subcommand."""
    parser = _SingleLineErrorParser(prog="pseudodiff", description="Root-free pseudotime with calibrated uncertainty.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("run", "infer the pseudotime of every cell in a file", _add_run_arguments),
        ("demo", "run on simulated data, print the accuracy and save a figure", _add_demo_arguments),
        ("train", "fine-tune a model, or pretrain one from scratch", _add_train_arguments),
    ):
        subparser = subparsers.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        add_arguments(subparser.add_argument)
    return parser


def _add_run_arguments(add: AddArgument) -> None:
    add("inputs", type=Path, nargs="+", metavar="INPUT", help=f"a data set, or one per sample: {SUPPORTED_FORMATS}")
    add("-o", "--output", type=Path, help="write the data with its results, as .h5ad or .zarr")
    add("--csv", type=Path, metavar="FILE", help="write each cell's mean, variance, 90%% interval and fates")
    add("--figure", type=Path, metavar="FILE", help="write a summary figure, as .png, .pdf or .svg")
    add("--tables", type=Path, metavar="DIRECTORY", help="write the tree, fates, groups, genes and contrasts as .csv")
    add("--report", type=Path, metavar="FILE", help="write the full analysis as one .html page")
    add("--groupby", metavar="COLUMN", help="obs column of clusters or cell types, for the lineage tree and the fates")
    pair = {"action": "append", "nargs": 2, "metavar": ("PARENT", "CHILD")}
    add("--edges", **pair, help="a known edge between two groups of --groupby; repeatable")
    add("--forbidden-edges", **pair, help="an edge that the tree must not contain; repeatable")
    add("--terminal-states", action="append", metavar="GROUP", help="a terminal group of --groupby; repeatable")
    add("--condition", metavar="COLUMN", help="obs column of conditions to align and compare")
    add("--control", metavar="LABEL", help="control condition of the comparison (default: the first)")
    add("--sample-key", metavar="COLUMN", help="obs column of replicates, for driver genes and tests of conditions")
    add("--gene-sets", type=Path, metavar="FILE", help="pathways or regulons to test, as .gmt, .csv or .tsv")
    add("--reference", type=Path, metavar="FILE", help="map the cells onto the pseudotime of this earlier output")
    add("--root", action="append", metavar="CELLS", help="root cells: COLUMN=LABEL or a cell name; repeatable")
    add("--terminal", action="append", metavar="CELLS", help="terminal cells, in the syntax of --root")
    add("--time-key", metavar="COLUMN", help="obs column of collection times")
    add("--batch-key", metavar="COLUMN", help="obs column of batches")
    add("--use-rep", metavar="KEY", help="obsm embedding to use instead of principal components")
    _add_layer_arguments(add)
    add("--mask-obs", metavar="COLUMN", help="boolean obs column of the cells to keep")
    add("--mask-var", metavar="COLUMN", help="boolean var column of the genes to keep")
    add("--n-samples", type=int, metavar="N", help="number of posterior samples (default: 100)")
    add("--model", help="checkpoint file, or the name of a pretrained model")
    add("--key-added", default="pseudotime", metavar="KEY", help="name of the result (default: pseudotime)")
    add("--scheduler", metavar="ADDRESS", help="Dask scheduler, whose workers can read INPUT (.h5ad or .zarr)")
    _add_common_arguments(add, default_device="cpu")


def _add_demo_arguments(add: AddArgument) -> None:
    add("--figure", type=Path, default=Path("demo.png"), metavar="FILE", help="path of the figure (default: demo.png)")
    _add_common_arguments(add, default_device="cpu")


def _add_train_arguments(add: AddArgument) -> None:
    add("inputs", type=Path, nargs="*", metavar="INPUT", help=f"data to fine-tune on: {SUPPORTED_FORMATS}")
    add("-o", "--output", type=Path, required=True, help=".safetensors file to write; an interrupted run resumes")
    add("--kind", choices=MODEL_KINDS, default="joint", help="kind of model (default: joint)")
    add("--prior", type=Path, metavar="FILE", help="JSON object with the fields of Prior to override")
    add("--time-key", metavar="COLUMN", help="obs column of collection times to train on")
    add("--init", metavar="MODEL", help="initial checkpoint (default: the pretrained model)")
    add("--from-scratch", action="store_true", help="initialize the weights randomly")
    add("--max-time", type=float, metavar="SECONDS", help="time limit (default: 300, unless --steps is given)")
    add("--steps", type=int, metavar="N", help="maximum number of training steps")
    add("--learning-rate", type=float, metavar="RATE", help="peak learning rate")
    add("--workers", type=int, default=0, metavar="N", help="simulation processes, without INPUT (default: 0)")
    add("--architecture", type=json.loads, metavar="JSON", help='network sizes to change, such as {"trunk_depth": 5}')
    _add_layer_arguments(add)
    _add_common_arguments(add, default_device="cuda if it is usable")


def _add_layer_arguments(add: AddArgument) -> None:
    add("--layer", help="use only the expression in this layer, or in X or raw.X")
    add("--spliced", action="append", metavar="LAYER", help="layer of spliced counts, or X; repeat to sum layers")
    add("--unspliced", action="append", metavar="LAYER", help="layer of unspliced counts; repeat to sum layers")


def _add_common_arguments(add: AddArgument, *, default_device: str) -> None:
    add("--device", help=f"cpu, cuda or cuda:N (default: {default_device})")
    add("--seed", type=int, default=0, metavar="N", help="random seed (default: 0)")
    add("-f", "--force", action="store_true", help="overwrite existing output files")

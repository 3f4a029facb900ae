"""Regenerate the figures of the README and the tutorials by running the code blocks of those pages.

python benchmarks/tutorial_figures.py DATA
"""

import argparse
import contextlib
import io
import re
import tempfile
from pathlib import Path
from unittest.mock import patch

import matplotlib.pyplot as plt
from anndata import AnnData, read_h5ad
from PIL import Image

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
PAGES = (
    "README.md",
    "docs/tutorial.md",
    "docs/expression.md",
    "docs/conditions.md",
    "docs/programs.md",
    "docs/timing.md",
)
CODE_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
IMAGE_LINK_PATTERN = re.compile(r"!\[.*?\]\((\S*images/\S+\.png)\)")
DPI = 100


def run_page(page_path: Path, pancreas: AnnData) -> tuple[dict, dict[Path, Image.Image]]:
    """Run the Python blocks of a Markdown page, with `pancreas` in place of the downloaded data set.

    Returns their variables and the figures that they showed. The n-th figure is keyed by the page's n-th image path.
    """
    text = page_path.read_text(encoding="utf-8")
    variables = {}
    figures = []

    def capture_figure() -> None:
        buffer = io.BytesIO()
        plt.savefig(buffer, format="png", dpi=DPI, bbox_inches="tight")
        plt.close()
        figures.append(Image.open(buffer))

    with patch("pseudodiff.datasets.pancreas", pancreas.copy), patch.object(plt, "show", capture_figure):
        for block in CODE_BLOCK_PATTERN.finditer(text):
            padding = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks have the page's line numbers
            exec(compile(padding + block[1], page_path, "exec"), variables)
    image_paths = [page_path.parent / link for link in IMAGE_LINK_PATTERN.findall(text)]
    return variables, dict(zip(image_paths, figures, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, metavar="DATA", help="directory that contains pancreas.h5ad")
    pancreas = read_h5ad(parser.parse_args().data_directory / "pancreas.h5ad")
    plt.switch_backend("agg")
    with tempfile.TemporaryDirectory() as working_directory, contextlib.chdir(working_directory):
        for page in PAGES:
            _, figures = run_page(REPOSITORY_ROOT / page, pancreas)
            for path, figure in figures.items():
                figure.convert("RGB").save(path, optimize=True)
                print(f"{path.relative_to(REPOSITORY_ROOT)}: {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()

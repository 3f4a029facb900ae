"""Root-free pseudotime with calibrated uncertainty, from a pretrained diffusion model."""

from typing import TYPE_CHECKING

import lazy_loader

from pseudodiff._errors import InputError

if TYPE_CHECKING:
    from pseudodiff import datasets, get, pl, pp, tl
    from pseudodiff._io.readers.samples import read
    from pseudodiff._models.model import Model
    from pseudodiff._report.page import report
    from pseudodiff.simulation import Prior
    from pseudodiff.training.train import train

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "Model",
    "Prior",
    "__version__",
    "datasets",
    "get",
    "pl",
    "pp",
    "read",
    "report",
    "tl",
    "train",
]

# Lazy imports keep `import pseudodiff` fast, and let pretraining run without anndata.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submodules=["datasets", "get", "pl", "pp", "tl"],
    submod_attrs={
        "_io.readers.samples": ["read"],
        "_models.model": ["Model"],
        "_report.page": ["report"],
        "simulation": ["Prior"],
        "training.train": ["train"],
    },
)


def __dir__() -> list[str]:
    return list(__all__)

"""Select the expression for a significance test, which needs values with independent noise in each cell."""

import logging
from contextlib import suppress
from dataclasses import replace

import numpy as np
from anndata import AnnData

from pseudodiff._errors import InputError
from pseudodiff._expression.config import ExpressionConfig
from pseudodiff._input.counts import CountReader
from pseudodiff._input.layers import resolve_layers
from pseudodiff._input.smoothing import is_smoothed

_FALLBACK_LAYERS = (None, "counts", "raw.X", "X")  # None selects the layers that a run reads by default

logger = logging.getLogger("pseudodiff")


def select_unsmoothed_config(adata: AnnData, config: ExpressionConfig, cells: np.ndarray) -> ExpressionConfig:
    """Return `config`, or one that reads the object's counts if the run's values of the sorted `cells` are smoothed."""
    reader = config.create_reader(adata)
    if not is_smoothed(reader, cells):
        return config
    smoothed_name = " + ".join(reader.choice.spliced)
    for layer in _FALLBACK_LAYERS:
        with suppress(InputError):  # the layer is absent, or has negative values
            choice = resolve_layers(adata, layer=layer)
            if choice.spliced != reader.choice.spliced and not is_smoothed(CountReader(adata, choice), cells):
                logger.info("Testing %r, because %r is smoothed or imputed.", " + ".join(choice.spliced), smoothed_name)
                return replace(config, layer_choice=choice, reference_arrays=None)
    raise InputError(
        f"The values in {smoothed_name!r} are smoothed or imputed: cells share their noise, so p-values would be "
        "invalid. Store the measured counts in layers['counts'] or in `raw`, and repeat this call."
    )

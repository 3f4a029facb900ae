"""Map the inputs of `pseudodiff run --reference`, each as a separate batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from pseudodiff._input.layers import LayerChoice
from pseudodiff._io.concatenation import concatenate_obs
from pseudodiff._results.derived import clear_derived
from pseudodiff._results.keys import Keys
from pseudodiff.tl import ingest


def map_samples(samples: Sequence[AnnData], merged: AnnData, reference: AnnData, key: str, **options: Any) -> None:
    """Map each of `samples` onto `reference`, and store the results in `merged`, their concatenation.

    One `ingest` call on `merged` would fit one batch effect to all samples, and score their differences as novelty.
    """
    for sample in samples:
        ingest(sample, reference, key=key, **options)
    if len(samples) == 1:  # `merged` is that sample
        return

    keys = Keys(key)
    clear_derived(merged, keys)
    obs = concatenate_obs(samples)
    for container, name in [
        *keys.list_slots("pseudotime"),
        *keys.list_slots("lineages"),
        *keys.list_slots("real_time"),
    ]:
        if container == "obs" and name in obs:
            merged.obs[name] = obs[name].array
        elif container == "obsm" and name in samples[0].obsm:
            parts: list[Any] = [sample.obsm[name] for sample in samples]
            is_table = isinstance(parts[0], pd.DataFrame)
            merged.obsm[name] = pd.concat(parts).set_axis(merged.obs_names) if is_table else np.concatenate(parts)

    # The summaries differ only in their parameters. `merged` has only the layers that all samples have.
    source = min(samples, key=lambda sample: len(LayerChoice.from_params(sample.uns[key]["params"]).names))
    merged.uns.update({name: value for name, value in source.uns.items() if name == key or name.startswith(f"{key}_")})
    merged.uns[key]["params"]["n_cells"] = merged.n_obs

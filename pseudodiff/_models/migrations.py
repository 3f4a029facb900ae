"""Migration of parameter names, config keys and history keys from older checkpoint formats to the current one."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from pseudodiff._models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Migration:
    """The renames from one format version to the next, for one kind of model."""

    # Regular expression -> replacement. They are applied in order to each parameter name.
    parameters: dict[str, str]
    config_keys: dict[str, str] = field(default_factory=dict)
    history_keys: dict[str, str] = field(default_factory=dict)


_TRANSFORMER_BLOCK_RENAMES = {
    r"\.mix\.": ".out_proj.",
    r"\.feed\.": ".ffn.",
    r"\.feed_norm\.": ".ffn_norm.",
}

# Model kind -> format version -> migration from that version to the next.
MIGRATIONS = {
    "joint": {
        1: Migration(
            parameters={
                r"^trunk\.pair_views\.": "trunk.pair_bias.",
                r"^trunk\.verdicts\.": "trunk.classifier.",
                r"^trunk\.origin_without_lag\.": "trunk.undirected_origin.",
                r"^guesser\.pair_views\.": "guesser.pair_bias.",
                r"^guesser\.embed_sum\.": "guesser.embed_integral.",
            },
            history_keys={"arrows": "precedence", "outline": "auxiliary"},
        ),
        2: Migration(
            parameters={
                **_TRANSFORMER_BLOCK_RENAMES,
                r"^trunk\.genes\.": "trunk.gene_encoder.",
                r"^trunk\.gene_encoder\.summarise\.": "trunk.gene_encoder.summary_mlp.",
                r"^trunk\.gene_encoder\.modulate\.": "trunk.gene_encoder.modulation.",
                r"^trunk\.edges\.": "trunk.edge_gate.",
                r"^trunk\.reliability\.": "trunk.node_gate.",
                r"^trunk\.origin\.": "trunk.root_head.",
                r"^trunk\.evidence\.": "trunk.root_score_weights.",
                r"^trunk\.undirected_origin\.": "trunk.undirected_root_head.",
                r"^trunk\.support\.": "trunk.residual_classifier.",
                r"^trunk\.support_out\.": "trunk.residual_classifier_out.",
                r"^guesser\.": "gaussian_head.",
                r"^gaussian_head\.ends\.": "gaussian_head.node_projection.",
                r"(\.regressions\.\d+)\.probes\.": r"\1.target_projection.",
                r"(\.regressions\.\d+)\.weights\.": r"\1.coefficient_head.",
                r"(\.regressions\.\d+)\.feed_back\.": r"\1.token_update.",
            },
            config_keys={"guess_depth": "gaussian_head_depth"},
            history_keys={
                "origin": "root",
                "hints": "conditioning",
                "error": "absolute_error",
                "guess": "gaussian",
                "cells": "readout",
            },
        ),
    },
    "gene": {
        1: Migration(parameters={r"^favoured\.": "reading_head."}),
        2: Migration(
            parameters={
                **_TRANSFORMER_BLOCK_RENAMES,
                r"^reading_head\.": "hypothesis_head.",
                r"^bins\.": "bin_head.",
                r"^pace\.": "time_warp.",
                r"^context\.": "embed_context.",
                r"^step\.": "embed_step.",
                r"^state\.": "embed_state.",
                r"^readout\.shared\.": "readout.base.",
                r"^readout\.guide\.": "readout.anchor_selector.",
            },
            config_keys={"readings": "n_hypotheses"},
            history_keys={"first": "bins", "reading": "hypothesis", "pace": "time_warp", "cells": "readout"},
        ),
    },
}

# Prefixes of the parameters that format 1 lacks. Each of these modules ends in a zero-initialized layer, so the
# network's output is unchanged, and fine-tuning can still train them.
PARAMETERS_ADDED_IN_FORMAT_2 = (
    "trunk.embed_quality.",
    "trunk.residual_classifier.",
    "trunk.residual_classifier_out.",
    "gaussian_head.embed_covariates.",
    "gaussian_head.regressions.",
)


def migrate_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """A model checkpoint with the current parameter names, config keys and history keys.

    `version` and `sha256` remain those of the file, because a migration does not change the model's identity.
    """
    tensors = checkpoint.tensors
    header = dict(checkpoint.header)
    for migration in _get_migrations(header.get("kind"), checkpoint.version):
        tensors = {_rename_parameter(name, migration): tensor for name, tensor in tensors.items()}
        header["config"] = _rename_keys(header["config"], migration.config_keys)
        header["history"] = [_rename_keys(row, migration.history_keys) for row in header["history"]]
    return checkpoint._replace(tensors=tensors, header=header)


def migrate_resume_checkpoint(checkpoint: Checkpoint) -> Checkpoint:
    """A `.resume` checkpoint with the current parameter names and history keys.

    Its parameters are named `<network>.<parameter>`. Optimizer states are stored by index, and need no migration.
    """
    tensors = checkpoint.tensors
    header = dict(checkpoint.header)
    kind = header.get("identity", {}).get("kind")
    for migration in _get_migrations(kind, checkpoint.version):
        renamed_tensors = {}
        for name, tensor in tensors.items():
            network_name, separator, parameter_name = name.partition(".")
            renamed_tensors[network_name + separator + _rename_parameter(parameter_name, migration)] = tensor
        tensors = renamed_tensors
        history = [_rename_keys(row, migration.history_keys) for row in header["record"]["history"]]
        header["record"] = header["record"] | {"history": history}
    return checkpoint._replace(tensors=tensors, header=header)


def load_parameters(network: nn.Module, checkpoint: Checkpoint) -> None:
    """Load the result of `migrate_checkpoint` into a newly initialized `network`."""
    added_parameters: dict[str, Tensor] = {}
    if checkpoint.version == 1:
        added_parameters = {
            name: tensor
            for name, tensor in network.state_dict().items()
            if name.startswith(PARAMETERS_ADDED_IN_FORMAT_2)
        }
    network.load_state_dict(added_parameters | checkpoint.tensors)


def _get_migrations(kind: Any, version: int) -> list[Migration]:
    """The migrations, in order, that a checkpoint of this `kind` and format `version` needs."""
    return [migration for source_version, migration in MIGRATIONS.get(kind, {}).items() if source_version >= version]


def _rename_parameter(name: str, migration: Migration) -> str:
    for pattern, replacement in migration.parameters.items():
        name = re.sub(pattern, replacement, name)
    return name


def _rename_keys(mapping: dict[str, Any], renames: dict[str, str]) -> dict[str, Any]:
    return {renames.get(key, key): value for key, value in mapping.items()}

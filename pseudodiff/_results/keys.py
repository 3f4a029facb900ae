"""The name of every AnnData slot that pseudodiff writes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Slot:
    """A descriptor on `Keys` that evaluates to the slot name "<key>_<suffix>"."""

    container: str  # the AnnData attribute that holds the slot
    suffix: str  # part of the stored format: never change it
    tool: str  # the function of `tl` that writes the slot

    def __get__(self, keys: Keys, owner: type) -> str:
        return f"{keys.key}_{self.suffix}"


@dataclass(frozen=True)
class Keys:
    """The slot names of the run stored under `key`. The run's summary is `uns[key]`."""

    key: str

    samples = Slot("obsm", "samples", tool="pseudotime")  # [cells, samples]
    mean = Slot("obs", "mean", tool="pseudotime")
    var = Slot("obs", "var", tool="pseudotime")
    root_probability = Slot("obs", "start", tool="pseudotime")
    is_root = Slot("obs", "root_cells", tool="pseudotime")  # only for runs with `root`
    landmark = Slot("obs", "landmark", tool="pseudotime")  # -1 for masked cells
    novelty = Slot("obs", "novelty", tool="pseudotime")  # only for mapped cells
    is_empty = Slot("obs", "empty", tool="pseudotime")  # absent from results of earlier releases
    run_id = Slot("obs", "run", tool="pseudotime")  # per cell, so that concatenated runs can be detected

    velocity = Slot("layers", "velocity", tool="velocity")
    transitions = Slot("obsp", "transitions", tool="transition_matrix")

    real_time = Slot("obs", "real", tool="real_time")
    real_time_low = Slot("obs", "real_low", tool="real_time")
    real_time_high = Slot("obs", "real_high", tool="real_time")

    lineages = Slot("uns", "lineages", tool="lineages")  # the tree, and the column names of `fates`
    branch = Slot("obs", "branch", tool="lineages")
    is_unrelated = Slot("obs", "unrelated", tool="lineages")  # absent for mapped cells
    fate_entropy = Slot("obs", "fate_entropy", tool="lineages")
    fates = Slot("obsm", "fates", tool="lineages")  # [cells, terminal states]
    initial_states = Slot("obs", "initial_states", tool="lineages")
    terminal_states = Slot("obs", "terminal_states", tool="lineages")
    tree_id = Slot("obs", "tree", tool="lineages")  # ties `fates` to the tree; absent from results of earlier releases

    genes = Slot("uns", "genes", tool="gene_pseudotime")  # the gene names, and the settings of each gene's run
    gene_mean = Slot("obsm", "gene_mean", tool="gene_pseudotime")  # [cells, genes]
    gene_var = Slot("obsm", "gene_var", tool="gene_pseudotime")  # [cells, genes]
    gene_samples = Slot("obsm", "gene_samples", tool="gene_pseudotime")  # [cells, genes * stored samples], gene-major

    def list_slots(self, tool: str) -> list[tuple[str, str]]:
        """Return the container and the name of each slot that `tool`, a function of `tl`, writes."""
        slots = {attribute: slot for attribute, slot in vars(Keys).items() if isinstance(slot, Slot)}
        return [(slot.container, getattr(self, attribute)) for attribute, slot in slots.items() if slot.tool == tool]

"""Downstream tools on the concatenation of a reference and a mapped query."""

import anndata as ad
import pytest

from pseudodiff import InputError, get, pl, tl

TERMINAL_STATES = ["Mono/Macro", "$a_b$, late"]


def test_reference_and_query_form_one_run_with_fates(fork_counts):
    reference = fork_counts[:600].copy()
    query = fork_counts[600:].copy()
    tl.pseudotime(reference, root={"clusters": "Stem"})
    tl.lineages(reference, "clusters", terminal_states=TERMINAL_STATES)
    tl.ingest(query, reference[:300])
    concatenated = ad.concat([reference, query], uns_merge="first")

    expected_fate = query.obs["clusters"][query.obs["clusters"].isin(TERMINAL_STATES)].astype(str)
    predicted_fate = get.fates(concatenated).loc[expected_fate.index].fillna(0).idxmax(axis=1)
    assert (predicted_fate == expected_fate).mean() > 0.9
    assert (concatenated.obs.loc[expected_fate.index, "pseudotime_branch"] == expected_fate).mean() > 0.85
    median_entropy = query.obs.groupby("clusters", observed=True)["pseudotime_fate_entropy"].median()
    assert median_entropy[TERMINAL_STATES].max() < 0.3
    assert median_entropy["Stem"] > 0.7

    assert get.tree(concatenated).equals(get.tree(reference))
    assert tl.group_order(concatenated, "clusters").index[0] == "Stem"
    assert len(tl.rank_genes(concatenated)) == concatenated.n_vars
    reference_drivers = tl.driver_genes(reference, TERMINAL_STATES[0]).index[:15]
    assert tl.driver_genes(concatenated, TERMINAL_STATES[0]).index[0] in reference_drivers
    assert pl.tree(concatenated, show=False).has_data()
    with pytest.raises(InputError, match="onto itself"):
        tl.ingest(reference, reference)

    tl.pseudotime(query, root={"clusters": "Stem"})
    assert "pseudotime_novelty" not in query.obs
    with pytest.raises(InputError, match="separate runs"):
        tl.group_order(ad.concat([reference, query], uns_merge="first"), "clusters")

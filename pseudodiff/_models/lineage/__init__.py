"""The lineage model: features of partitioned cells, and a network that predicts how the parts are related."""

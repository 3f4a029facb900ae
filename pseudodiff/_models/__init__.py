"""The networks, their features and samplers, and their checkpoints."""

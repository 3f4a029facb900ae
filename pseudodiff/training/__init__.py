"""Pretraining and fine-tuning. Only `train.py` reads AnnData objects; the other modules operate on tensors."""

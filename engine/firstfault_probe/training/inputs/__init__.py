"""The checks of what goes into a model and its loss: checkpoints, batches, labels and logits."""

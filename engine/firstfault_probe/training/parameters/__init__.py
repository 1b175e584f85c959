"""Checks that the weights in use are registered, are in an optimizer, get gradients and change."""

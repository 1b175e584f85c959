"""Finds the tensors in a checkpoint's file and counts their bad values, without torch and without running anything."""

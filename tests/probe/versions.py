"""Marks for the tests that older releases of torch cannot run."""

import pytest
import torch

needs_half = pytest.mark.skipif(torch.__version__ < (2, 3), reason="this torch has few fp16 kernels for the CPU")

"""What grammars tell the sampler. This file does not import torch, since the loop needs it."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

# By entry of a step: the tokens that its grammar allows next, and then after each of its first few drafts. A later
# draft is rejected. Token t is bit t % 32 of word t // 32.
Masks = Mapping[int, Sequence[NDArray[np.int32]]]

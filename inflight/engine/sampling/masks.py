"""What grammars tell the sampler. This file does not import torch, since the loop needs it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

# By entry of a step: the tokens that its grammar allows. Token t is bit t % 32 of word t // 32.
Masks = Mapping[int, NDArray[np.int32]]

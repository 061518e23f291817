import math

import pytest
import torch

from lehr import Refusal
from lehr.generation import Sampling, pick


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_output_that_is_not_finite_is_refused_by_its_cause(temperature):
    def picked(*logits):
        return pick(torch.tensor(logits), Sampling(temperature=temperature), torch.Generator())

    assert picked(-math.inf, 1.0) == 1
    for broken in (math.nan, math.inf):
        with pytest.raises(Refusal, match="damaged or have diverged"):
            picked(broken, 1.0)

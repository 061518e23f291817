"""Parameters' names in other programs, as substitutions that are applied in turn."""

import re
from collections.abc import Sequence

Renames = Sequence[tuple[str, str]]

# The published Mamba's names, which transformers and hermes share but for `a_log` and `skip`.
MAMBA: Renames = (
    (r"\.mixer\.[xz]\.", ".mixer.in_proj."),
    (r"\.mixer\.(dt_in|b|c)\.", ".mixer.x_proj."),
    (r"\.mixer\.conv_", ".mixer.conv1d."),
    (r"\.mixer\.dt_out\.", ".mixer.dt_proj."),
    (r"\.mixer\.dt_bias", ".mixer.dt_proj.bias"),
    (r"\.mixer\.out\.", ".mixer.out_proj."),
)


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name

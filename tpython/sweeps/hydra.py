"""Keep the outputs of a Hydra sweep's points apart.

By default Hydra names a run's folder by the second, and a sweep's points start together.
"""

from __future__ import annotations

import re
from functools import cache

from tpython.base import files, text
from tpython.workspace import choose, freeze

OWN_FOLDER = "hydra.run.dir=outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}_"  # The point's name follows.


@cache
def has_default_folder(script: str, cwd: str) -> bool:
    """If that is not sure, the script's own choice stands, and the user is warned."""
    if b"hydra.main" in files.read_if_there(script):
        root, wide = freeze.find_root(cwd, script)
        names = choose.choose(root, choose.Rules(only_packages=wide)).files
        configs = (
            files.read_if_there(f"{root}/{name}") for name in names if name.endswith(".yaml")
        )
        if not any(re.search(rb"\brun(:|\.dir)", config) for config in configs):
            return True
    text.say(
        "if Hydra names a run's folder by the time, points that start together overwrite each "
        'other\'s outputs.\nTo keep them apart, add "hydra.run.dir=outputs/{name}" to the command.'
    )
    return False

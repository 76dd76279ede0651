"""Print what kvshm and its extras for L2 depend on, for pip.

requirements.py server    all but torch, which only clients and `kvshm bench` import
requirements.py lowest    each at the lowest release that kvshm declares
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in dict.fromkeys([*project["dependencies"], *extras["l2"], *extras["valkey"]]):
    name, bound = requirement.split(">=")
    if sys.argv[1] == "lowest":
        print(f"{name}=={bound}")
    elif name != "torch":
        print(requirement)

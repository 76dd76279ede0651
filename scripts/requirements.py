"""Print what kvshm and its l2 extra depend on, for pip.

requirements.py server    all but torch, which only clients and `kvshm bench` import
requirements.py lowest    each at the lowest release that kvshm declares
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in (*project["dependencies"], *project["optional-dependencies"]["l2"]):
    name, bound = requirement.split(">=")
    if sys.argv[1] == "lowest":
        print(f"{name}=={bound}")
    elif name != "torch":
        print(requirement)

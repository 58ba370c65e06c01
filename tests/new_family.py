"""The family in docs/architecture.md, loaded as if a reader had put it into the package."""

import re
import sys
from pathlib import Path
from types import ModuleType

_page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
(SOURCE,) = re.findall(r"```python\n(.*?)```", _page, re.DOTALL)
assert SOURCE.count("\n") < 100
_module = sys.modules["ppdeep.models.sparse_coding"] = ModuleType("ppdeep.models.sparse_coding")
exec(SOURCE, vars(_module))
SparseCoding = _module.SparseCoding

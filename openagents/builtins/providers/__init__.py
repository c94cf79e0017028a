"""Wherever click is installed, importing httpx loads its command line too, with rich and pygments.

That is a tenth of the time to a first answer and of the memory, so a stand-in puts it off until `httpx.main` is called.
"""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any

_COMMAND_LINE = "httpx._main"


def _load_and_run(*args: Any, **kwargs: Any) -> Any:
    if sys.modules.get(_COMMAND_LINE) is _stand_in:
        del sys.modules[_COMMAND_LINE]
    return import_module(_COMMAND_LINE).main(*args, **kwargs)


_stand_in = ModuleType(_COMMAND_LINE)
vars(_stand_in)["main"] = _load_and_run
if "httpx" not in sys.modules:
    sys.modules.setdefault(_COMMAND_LINE, _stand_in)

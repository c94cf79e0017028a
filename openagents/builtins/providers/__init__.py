from openagents.builtins.postponing import import_httpx

import_httpx()

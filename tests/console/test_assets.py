import re
from urllib.parse import urljoin

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from openagents import Agent
from openagents.server import create_app
from tests.server.helpers import client_of

REFERENCE = re.compile(r'(?:href|src)="([^"#]+)"|from "([^"]+)";')


@pytest.mark.anyio
async def test_the_page_and_all_it_loads_need_no_key_under_a_prefix():
    client = client_of(Starlette(routes=[Mount("/a/b", create_app(Agent(llm="mock"), api_key="secret"))]))
    paths = ["/a/b/"]
    for path in paths:
        response = await client.get(path)
        assert response.status_code == 200 and path.startswith("/a/b/")
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        assert response.headers["content-type"].startswith("text/javascript") == path.endswith(".js")
        assert (await client.get(path, headers={"if-none-match": response.headers["etag"]})).status_code == 304
        paths += {urljoin(path, "".join(found)) for found in REFERENCE.findall(response.text)} - {*paths}
    assert "/a/b/console/markdown.js" in paths
    assert (await client.get("/a/b/v1/sessions")).status_code == 401
    assert (await client.get("/a/b/console/__init__.py")).status_code == 404

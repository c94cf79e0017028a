"""A hand-written loop on one `httpx.AsyncClient` or, with "pools", on one for each request in flight."""

from functools import partial

import httpx

from tests.benchmarks.contestants.by_hand import converse, delta, opening


def build(url, option, database):
    url += "/chat/completions"
    new_client = partial(httpx.AsyncClient, timeout=600, verify=httpx.create_ssl_context())
    shared, idle = new_client(), []

    async def post(body):
        client = (idle.pop() if idle else new_client()) if option == "pools" else shared
        reply = (await client.post(url, json=body)).json()
        if option == "pools":
            idle.append(client)
        return reply

    async def stream(text):
        async with shared.stream("POST", url, json={**opening(text), "stream": True}) as response:
            return "".join([delta(line) async for line in response.aiter_lines()])

    return partial(converse, post), stream

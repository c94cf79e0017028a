"""The floor: the same loop on a socket, understanding only this server's replies."""

import asyncio
import json
import re
from functools import partial
from urllib.parse import urlsplit

from tests.benchmarks.contestants.by_hand import converse


def build(url, option, database):
    idle = []

    async def post(body):
        reader, writer = idle.pop() if idle else await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        data = json.dumps(body).encode()
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (len(data), data))
        head = await reader.readuntil(b"\r\n\r\n")
        reply = json.loads(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
        idle.append((reader, writer))
        return reply

    return partial(converse, post), None

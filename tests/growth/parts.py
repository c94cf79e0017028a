"""A store that counts what is read from it, and files to send."""

import random

from openagents import Attachment, registry
from openagents.journal import StoreWrapper


class Counting(StoreWrapper):
    def __init__(self, inner=None):
        super().__init__(inner or registry.get("session_store", "in_memory").target())
        self.given = []

    def read(self, session_id, **filters):
        records = self.inner.read(session_id, **filters)
        self.given += records
        return records

    def last(self, session_id):
        record = self.inner.last(session_id)
        self.given += [record] if record else []
        return record

    def copies_of(self, file, session_id="s"):
        return sum(record.data.count(file.data) for record in self.inner.read(session_id))

    def reads_of(self, file):
        return sum(file.data in record.data for record in self.given)


def image(seed=0, size=3000):
    return Attachment.from_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(seed).randbytes(size), "image/png", f"{seed}.png")


def files_in(messages):
    return [file for message in messages for file in message.attachments]

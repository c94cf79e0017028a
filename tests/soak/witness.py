"""What really happens goes to files, apart from the store under test."""

import json
import mmap


class Witness:
    """Each fact is one appended line, written by one system call. A payment is made by writing its line."""

    def __init__(self, path):
        self.path = path
        path.write_text("\n")

    def note(self, fact, subject, detail=None):
        with open(self.path, "ab", buffering=0) as file:
            file.write(f"\n{json.dumps([fact, subject, detail])}".encode())

    def saw(self, fact, subject):
        """Whether that was noted, with no detail."""
        with open(self.path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            return lines.rfind(json.dumps([fact, subject, None]).encode()) >= 0

    def facts(self):
        # A kill can cut a write that crosses a page, so a line starts with its own newline and may lack its end.
        return [json.loads(line) for line in self.path.read_text().splitlines() if line.endswith("]")]

"""What a worker imports to shape its runs."""

from openagents import Reply
from tests.fleet import plugins

KEY = "sk-only-the-worker-knows"


class Keyed:
    def __init__(self, api_key: str):
        self.api_key = api_key

    async def complete(self, request):
        if request.messages[-1].text == "Have you the key?":
            return Reply(str(self.api_key == KEY))
        if request.messages[-1].text == "Fail with the key.":
            raise ValueError(f"401 for https://example.com/?key={self.api_key}")
        return await plugins.model(request)


def prepare(job):
    if job.input_text == "Prepare with the key.":
        raise ValueError(KEY)
    job.llm = {"provider": Keyed, "api_key": KEY}
    job.deps = [f"deps of {job.session_id}", job.metadata.get("tenant")]

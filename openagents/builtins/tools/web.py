"""Tools that speak HTTP, to public addresses unless the config allows others."""

import json
from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any, Literal

import anyio
from pydantic import BeforeValidator, Field

from openagents import Attachment, ToolError, tool
from openagents.builtins.tools.confined import confined
from openagents.builtins.tools.download import Downloader, body_text, status_error
from openagents.builtins.tools.outcomes import timing_out_with
from openagents.builtins.tools.paging import IMAGE_TYPES, Offset, page
from openagents.toolkit import SAFE_METHODS

Url = Annotated[str, Field(max_length=16_384, description="A full http or https URL.")]
Method = Annotated[
    Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"], BeforeValidator(lambda name: str(name).upper())
]


@tool(name="http_request", sequential=True)
@tool(name="http", sequential=True)
class HttpRequest(Downloader):
    """Send an HTTP request, as to an API, and get the response's status, headers and body."""

    async def invoke(
        self,
        url: Url,
        method: Method = "GET",
        headers: dict[str, str] | None = None,
        body: str | dict[str, Any] | list[Any] | None = None,
    ) -> dict[str, Any]:
        """Send the request.

        Args:
            body: Text is sent as it is; an object or an array is sent as JSON.
        """
        if isinstance(body, dict | list):
            body, headers = json.dumps(body), {"content-type": "application/json", **(headers or {})}
        timed_out = partial(ToolError, f"The {method} request timed out (timeout_ms).", outcome="failed")
        deadline = anyio.current_effective_deadline()
        with timing_out_with(deadline, timed_out) if method in SAFE_METHODS else nullcontext():
            answer = await self.download(method, url, headers or {}, (body or "").encode())
        final, response, content, is_in_doubt = answer
        text = body_text(response, content)
        text = f"<{len(content)} bytes of binary data>" if text is None else self.redact(text)
        if is_in_doubt and response.is_error:
            raise status_error(answer, text)
        return {
            "status": response.status_code,
            "url": self.redact(str(final)),
            "headers": {name: self.redact(value) for name, value in response.headers.items() if name != "set-cookie"},
            "body": text,
        }


@tool(name="web_fetch", read_only=True)
class WebFetch(Downloader):
    """Read a web page as Markdown, or look at an image on the web. Scripts on the page are not run."""

    idempotent = True

    async def invoke(self, url: Url, offset: Offset = 0) -> str | Attachment:
        final, response, content, _ = await self.download("GET", url, {"accept": "text/html, text/*;q=0.9, */*;q=0.5"})
        if not response.is_success:
            raise ToolError(f"{final.host} answered {response.status_code} {self.redact(response.reason_phrase)}.")
        media_type = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
        if media_type in IMAGE_TYPES:
            return Attachment.from_bytes(content, media_type)
        text = body_text(response, content)
        if text is None or media_type == "application/pdf":
            raise ToolError(f"This is {media_type:.100}, and only pages, text and images can be read.")
        if media_type in ("text/html", "application/xhtml+xml"):
            html = content.decode("latin-1")
            text = await confined("markdown", html=html, charset=response.charset_encoding, url=str(final))
        return page(self.redact(text), offset)

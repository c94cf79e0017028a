"""What a server's words say about a request that it refused. They are hints: only its answer proves a repair."""

import re

from openagents.errors import ProviderError
from openagents.journal.values import as_text
from openagents.messages import Request

STATUSES = (400, 413, 415, 422)
MIN_WINDOW = 512
# The repairs that words may call for, the least harmful first.
HINTS = {
    "keys": r"propert(y|ies).{0,40}(key|name)|(key|name)s? .{0,30}match",
    "keywords": r"(unknown|unsupported|not (supported|permitted|allowed)).{0,80}(schema|parameters|function_decl)"
    r"|(schema|parameters).{0,80}(unknown|unsupported|not (supported|permitted|allowed))",
    "roles": r"alternat(e|ing)\b|\broles?\b",
    "system role": r"alternat(e|ing)\b|(system|developer) (role|message|instruction|prompt)",
    "tool roles": r"alternat(e|ing)\b|\broles?\b",
    "reasoning": r"thinking|reasoning|signature|encrypted",
    "attachments": r"image|\bvision|multi-?modal|\bpdf|documents?\b|\bmedia|attachment|\bfile",
}
TOO_MANY = r"too many|(at most|more than|up to|maximum of) \d+ (image|doc|pdf|file|attach)|number of (image|doc|file)"
SETTINGS = r"temperature|top_[pk]|tool_choice|max_\w*tokens|api.key|credit|billing|model.{0,60}(found|exist)"
# A chat template refuses with a 500, a router that has no model for images with a 404, and a moderator with a 403.
UNDER_ANY_STATUS = r"must alternate|\broles?\b.{0,40}(alternate|not supported)|image input|multi-?modal"
MODERATED = r"flagged|moderation"
# No wait helps a request that is larger than a whole minute's allowance.
TOKEN_RATE = r"(?<!output )tokens per min|\bTPM\b|input_token_count"
ERROR_CODE = re.compile(r"\(\d+\)")  # as in MiniMax's "context window exceeds limit (2013)"
WORD = re.compile(r"[\w-]+", re.ASCII)
NO_IDENTIFIER = re.compile(r"\D*|-?\d+k?(-?tokens?)?")
NUMBER = r"(\d(?:[\d,]*\d)?)(k\b)?(?![\d,]*\d| ?(?:bytes|char|[kmg]i?b))"
WINDOW_FORMS = (
    r"(?:\d|tokens) > ?" + NUMBER,
    r"(?:<=|at most|cannot exceed|less than) " + NUMBER,
    r"(?:context[ _](?:length|window|size)|n_ctx|max_model_len|maximum|limit)"
    r"(?:(?!exceeded|\bby\b|\bid\b|code|request|sent|given)\D){0,45}?" + NUMBER,
    r"(?<![\d,])" + NUMBER + r"[ -](?:tokens? (?:limit|max|context|window)|maximum context|input tokens per)",
)


def says(error: ProviderError, pattern: str) -> bool:
    return bool(re.search(pattern, str(error), re.IGNORECASE))


def is_refusal(error: ProviderError) -> bool:
    """Whether the fault may lie in what the request holds."""
    is_named = error.status in (200, 404, 500) and says(error, UNDER_ANY_STATUS)
    return error.context_overflow or is_named or invites_guesses(error) or _is_bad_request(error)


def invites_guesses(error: ProviderError) -> bool:
    """Whether it is worth trying repairs that the words do not name."""
    return (_is_bad_request(error) and not says(error, SETTINGS)) or (error.status == 403 and says(error, MODERATED))


def _is_bad_request(error: ProviderError) -> bool:
    return error.status in STATUSES and not error.retryable


def hinted(error: ProviderError) -> list[str]:
    return [kind for kind, hint in HINTS.items() if says(error, hint)]


def stated_window(error: ProviderError, request: Request) -> int | None:
    """The token limit in a server's own words. What it quotes from the request is not one."""
    words = _without_identifiers(str(error))
    if "token" not in words:
        words = ERROR_CODE.sub("", words) if "context" in words else ""
    for form in WINDOW_FORMS:
        for match in re.finditer(form, words):
            tokens = int(match[1].replace(",", "")) * (1000 if match[2] else 1)
            if tokens >= MIN_WINDOW and match[0] not in _words_of(request):
                return tokens
    return None


def is_over_rate(error: ProviderError, request: Request, tokens: float) -> bool:
    """Whether this request, of about `tokens`, is by itself more than the rate limit that refused it."""
    limit = stated_window(error, request) if says(error, TOKEN_RATE) else None
    return limit is not None and tokens > limit


def _without_identifiers(text: str) -> str:
    """The digits in an id or a model's name are no number."""
    return WORD.sub(lambda word: word[0] if NO_IDENTIFIER.fullmatch(word[0]) else "", text.lower())


def _words_of(request: Request) -> str:
    texts = [message.text for message in request.messages]
    calls = [call.params for message in request.messages for call in message.tool_calls]
    tools = [[tool.description, tool.parameters] for tool in request.tools]
    return _without_identifiers(" ".join([*texts, as_text([calls, tools, request.output_schema])]))

"""Recognises a refusal for size. Servers agree on no status or code for it, so their words decide."""

import re

MAX_CHARS = 2000  # what comes later is an echo of the request
# Phrases that mean nothing else.
CERTAIN = re.compile(
    r"context[_ ](length|window|size|limit)[_ ](is |was |has been )?exceeded|exceed_context_size|context.overflow"
    r"|(prompt|input)[_ ](is )?too[_ ]long|max(imum)?[_ ](context|prompt|model|sequence|input)[_ ](len|window|size)"
    r"|exceeds? (the )?(available )?context|exceeds the maximum number of tokens|context length of only"
    r"|(exceed|longer than|larger than|fit in).{0,40}context (window|length|size|limit)"
    r"|reduce the length of the messages|request_too_large|tokens_limit_reached|range of input length"
    r"|`inputs` (tokens \+|must have less than)|\bn_ctx\b"
    r"|(上下文|输入|提示词|prompt|tokens?).{0,20}(超长|过长|超[出过].{0,12}(长度|上限|最大))|超[出过].{0,12}上下文",
    re.IGNORECASE,
)
# Otherwise it takes something that has a size, and a word for too much of it...
MEASURED = re.compile(
    r"\b(context|prompts?|inputs?|messages?|conversation|history|request|payload|body|content|sequence|tokens?)\b",
    re.IGNORECASE,
)
EXCESS = re.compile(
    r"too (long|large|big|many tokens|many messages|much)|exceed|overflow|(longer|larger|bigger) than"
    r"|(over|above|beyond|past) (the|its|this)\b.{0,30}(limit|max|window|length)|(not|n't|cannot) fit"
    r"|(greater|more) than.{0,40}(context|tokens)|(context|window) is full|out of context"
    r"|at most [\d,]+ tokens|limit (is|of) [\d,]+ tokens|shorten|shorter",
    re.IGNORECASE,
)
# ...and no sign that the excess is of something that a shorter conversation would not mend.
SOMETHING_ELSE = re.compile(
    r"image|\bpdf|attachment|\bfile|audio|\btools\b|tool_calls|schema|\b(name|id|call_id|description|stop)\b"
    r"|max_\w*tokens|output tokens|temperature|cache_control|quota|credit|balance|budget|billing"
    r"|deadline|time ?out|timed out|retries|concurren|capacity|recursion",
    re.IGNORECASE,
)
THROTTLED = re.compile(
    r"rate.?limit|throttl|too many requests|(tokens|requests) per (sec|min|hour|day)|\b[TR]P[MD]\b|please wait",
    re.IGNORECASE,
)
# Groq's and OpenAI's words for a rate limit. No wait helps a request that is over it by itself.
ALLOWANCE = re.compile(r"\(TP[MD]\): Limit (\d{1,12}), (?:Used \d+, )?Requested ~?(\d{1,12})", re.IGNORECASE)


def is_overflow(status: int | None, codes: str, message: str) -> bool:
    message = message[:MAX_CHARS]
    words = f"{codes} {message}"
    if allowance := ALLOWANCE.search(message):
        return int(allowance[2]) > int(allowance[1])
    if status == 429 or THROTTLED.search(words):
        return False
    if status == 413 or CERTAIN.search(words):
        return True
    could_be = status in (None, 200, 400, 422, 500) and not SOMETHING_ELSE.search(message)
    return bool(could_be and MEASURED.search(message) and EXCESS.search(message))

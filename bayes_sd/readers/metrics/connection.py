"""What asking vLLM and asking Prometheus share: checking a URL, and keeping a key out of messages."""

import os
import re

import httpx

from bayes_sd.errors import InputError

# A shorter one, such as "vllm", may stand in sound data by chance, so only messages are cleared of it.
_UNMISTAKABLE = 8


def checked_url(text: str, example: str) -> httpx.URL:
    """The messages never repeat the URL, as it may hold a secret."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        raise InputError(f"the URL is not valid; give one such as {example}") from None
    if url.scheme not in ("http", "https") or not url.host or not 0 < (url.port or 80) < 2**16:
        raise InputError(f"give the server's whole URL, such as {example}")
    return url


def is_transient(status: int) -> bool:
    """Whether asking again may help."""
    return httpx.codes.is_server_error(status) or status == httpx.codes.TOO_MANY_REQUESTS


def header_value(variable: str, given: str | None = None) -> str:
    value = (given or os.environ.get(variable, "")).strip()
    # The HTTP library would quote such a value in its own error.
    if not (value.isascii() and value.isprintable()):
        name = "the API key" if given else variable
        raise InputError(f"{name} holds a character that cannot go in an HTTP header")
    return value


def redacted(text: str, secret: str, *, is_data: bool = False) -> str:
    """The text without the secret, even where JSON or a URL has escaped some of its characters."""
    if not secret or (is_data and len(secret) < _UNMISTAKABLE):
        return text
    if "\\" not in text and "%" not in text:
        return text.replace(secret, "***")
    spellings = (rf"(?:\\?{re.escape(each)}|(?i:(?:\\u00|%){ord(each):02x}))" for each in secret)
    return re.sub("".join(spellings), "***", text)

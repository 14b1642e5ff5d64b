"""Asking Prometheus's HTTP API for a stretch of vLLM's metrics."""

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any
from urllib.parse import unquote

import httpx
import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.readers.metrics.connection import checked_url, header_value, is_transient, redacted
from bayes_sd.readers.metrics.series import GENERATED, SCRAPE_TIME, STEP_S, TimeSeries, is_partial, series_in
from bayes_sd.readers.times import DAY, read_moment

TOKEN_VARIABLE, TENANT_VARIABLE = "PROMETHEUS_TOKEN", "PROMETHEUS_TENANT"
DEFAULT_DAYS, MAX_DAYS = 7, 92
# Engines times days. A week of 200 engines is some 40 million values.
MAX_ENGINE_DAYS = 1400
RETRY_PAUSES_S = (0.5, 2.0)
# A day at a time is far below Prometheus's limit of 11,000 points a series.
_STEPS_IN_A_QUERY = int(DAY) // STEP_S
_TIMEOUT_S = 130  # Just over Prometheus's own, whose error says more.
_REFUSED_QUERY = (httpx.codes.BAD_REQUEST, httpx.codes.UNPROCESSABLE_ENTITY)
_TOO_MUCH = re.compile(r"too many samples|maximum resolution|limit|exceed")
_NO_TENANT = re.compile(r"org.?id|tenant", re.IGNORECASE)
_SECRET = re.compile(r"token|key|secret|password|auth", re.IGNORECASE)
# Some collectors turn the colon into an underscore.
_PREFIXES = ("vllm:", "vllm_")


@dataclass(frozen=True)
class Address:
    """A server, and what to ask it for. Messages use only `url`, which holds no secret."""

    url: str
    matchers: tuple[str, ...]
    start: int
    end: int

    def selector(self, metric: str) -> str:
        """By its exact name, since some hosted services take no pattern for it."""
        return f"{metric}{{{','.join(self.matchers)}}}" if self.matchers else metric


def parse_address(text: str) -> Address:
    """After the ?, `days`, `start` and `end` give the period, and any other name a label's value."""
    url = checked_url(text, "http://127.0.0.1:9090")
    # Not parse_qsl, which would turn the + of a time zone or a pattern into a space.
    pairs = [tuple(map(unquote, part.partition("=")[::2])) for part in url.query.decode().split("&") if part]
    if url.userinfo or any(_SECRET.search(name) for name, _ in pairs):
        raise InputError(
            f"give the URL without a password or a token. A bearer token goes in {TOKEN_VARIABLE}"
        )
    base = re.sub(
        r"(?:/api/v1(?:/query(?:_range)?)?|/graph|/query)?/*$",
        "",
        str(url.copy_with(query=None, fragment=None)),
        count=1,
    )
    period = {name: value for name, value in pairs if name in ("days", "start", "end")}
    matchers = []
    for name, value in (pair for pair in pairs if pair[0] not in period):
        if not re.fullmatch(r"[a-zA-Z_]\w*", name, re.ASCII) or name in ("query", "step"):
            raise InputError(
                f"{base}: after the ?, give days, start, end or labels, as in ?days=3&namespace=prod"
            )
        operator = "=~" if value.startswith("~") else "="
        matchers.append(f"{name}{operator}{json.dumps(value.removeprefix('~'), ensure_ascii=False)}")
    return Address(base, tuple(matchers), *_period(period, base))


def _period(given: dict[str, str], place: str) -> tuple[int, int]:
    if len(given) == len(("days", "start", "end")):
        raise InputError(f"{place}: give two of days, start and end, not all three")
    days = given.get("days", str(DEFAULT_DAYS))
    if not re.fullmatch(r"\d{1,9}(?:\.\d+)?", days):
        raise InputError(f"{place}: days must be a number, not {days[:40]!r}")
    start, end = (_moment(given[name], name, place) if name in given else None for name in ("start", "end"))
    if end is None:
        end = start + float(days) * DAY if start is not None and "days" in given else time.time()
    start = end - float(days) * DAY if start is None else start
    if not STEP_S < end - start <= MAX_DAYS * DAY:
        raise InputError(f"{place}: the period must be over five minutes and at most {MAX_DAYS} days")
    # On whole steps, so that asking again gives the same points.
    return int(-(-start // STEP_S) * STEP_S), int(end // STEP_S * STEP_S)


def _moment(text: str, name: str, place: str) -> float:
    if (moment := read_moment(text)) is None:
        raise InputError(f"{place}: write {name} as 2026-01-31, 2026-01-31T14:00Z or Unix seconds")
    return moment


def fetch(url: str, names: Iterable[str]) -> tuple[list[TimeSeries], str]:
    """These metrics with the time of each scrape, and the URL as messages may show it.

    The token is sent to this address alone, and not kept.
    """
    address = parse_address(url)
    token, tenant = header_value(TOKEN_VARIABLE), header_value(TENANT_VARIABLE)
    headers = {"Authorization": token and f"Bearer {token}", "X-Scope-OrgID": tenant}
    with httpx.Client(headers={k: v for k, v in headers.items() if v}, timeout=_TIMEOUT_S) as client:
        session = _Session(client, address, token)
        scrapes = {
            prefix: found
            for prefix in _PREFIXES
            if (found := session.over_period(f"timestamp({address.selector(prefix + GENERATED)})"))
        }
        if not scrapes:
            labels = f" with {', '.join(address.matchers)}" if address.matchers else ""
            period = " to ".join(
                f"{pd.Timestamp(t, unit='s'):%Y-%m-%d %H:%M}" for t in (address.start, address.end)
            )
            raise InputError(f"{address.url}: it has no vLLM metrics{labels} from {period} UTC")
        series = [replace(each, name=SCRAPE_TIME) for found in scrapes.values() for each in found]
        engine_days = sum(len(each.times) for each in series) * STEP_S / DAY
        if engine_days > MAX_ENGINE_DAYS:
            raise InputError(
                f"{address.url}: {engine_days:,.0f} days of engines' metrics are over the limit of "
                f"{MAX_ENGINE_DAYS:,}; choose fewer with ?days=N or a label, such as ?namespace=prod"
            )
        for prefix, name in product(scrapes, names):
            series += session.over_period(address.selector(prefix + name))
        return series, address.url


@dataclass
class _Session:
    client: httpx.Client
    address: Address
    token: str

    def over_period(self, query: str) -> list[TimeSeries]:
        found, start, steps_at_once = [], self.address.start, _STEPS_IN_A_QUERY
        while start <= self.address.end:
            end = min(start + (steps_at_once - 1) * STEP_S, self.address.end)
            try:
                status, answer = self._ask({"query": query, "start": start, "end": end, "step": STEP_S})
                if status in _REFUSED_QUERY and _TOO_MUCH.search(str(answer)) and steps_at_once > 1:
                    steps_at_once //= 2
                    continue
                found += self._series(status, answer)
            except InputError as error:
                raise InputError(redacted(str(error), self.token)) from None
            start = end + STEP_S
        return found

    def _ask(self, parameters: dict[str, str | int]) -> tuple[int, Any]:
        """The status, and the answer as JSON or else as text. After a transient fault it asks again."""
        pauses = list(RETRY_PAUSES_S)
        while True:
            try:
                response = self.client.get(f"{self.address.url}/api/v1/query_range", params=parameters)
            except httpx.RequestError as error:
                if not pauses:
                    cause = str(error) or type(error).__name__
                    raise InputError(f"cannot reach {self.address.url}: {cause}") from None
            else:
                answer = redacted(response.text, self.token, is_data=True)
                with suppress(ValueError, RecursionError):
                    answer = json.loads(answer)
                if not pauses or not (is_transient(response.status_code) or is_partial(answer)):
                    return response.status_code, answer
            time.sleep(pauses.pop(0))

    def _series(self, status: int, answer: Any) -> list[TimeSeries]:
        refusal = f"{self.address.url} answered {status}"
        if status >= httpx.codes.BAD_REQUEST and _NO_TENANT.search(str(answer)):
            raise InputError(f"{refusal}: it needs the right tenant; put that in {TENANT_VARIABLE}")
        if status in (401, 403):
            cause = "it refused the token in" if self.token else "it needs a bearer token; put one in"
            raise InputError(f"{refusal}: {cause} {TOKEN_VARIABLE}")
        if isinstance(answer, dict) and "status" in answer:
            return series_in(answer, self.address.url)
        if is_transient(status):
            raise InputError(f"{refusal} {httpx.codes.get_reason_phrase(status)}; try again later")
        raise InputError(
            f"{refusal}, and not as Prometheus's API does. For vLLM itself, use `bayes-sd measure`"
        )

"""Asking a running vLLM server about itself. Nothing here sends it load."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import httpx

from bayes_sd.catalogue import load_catalogue
from bayes_sd.errors import InputError, warn
from bayes_sd.readers.fill.replicas import join_ranks
from bayes_sd.readers.logs.server_arguments import engine_name, server_arguments, unquantised_precision
from bayes_sd.readers.metrics.connection import checked_url, header_value, is_transient, redacted
from bayes_sd.readers.metrics.counters import by_engine, start_time
from bayes_sd.readers.metrics.scrape import Metrics, parse_metrics
from bayes_sd.readers.records import ROLE, Record, ToolRun, known
from bayes_sd.runs.columns import ENGINES, canonical_value

API_KEY_VARIABLE = "VLLM_API_KEY"
RATE_LIMITED = "a rate limit turned requests away. Raise it for this client, or go round it to the server"
# Enough for a dropped connection or a busy moment, and short for a server that is really gone.
RETRY_PAUSES_S = (0.2, 1.0)
_TIMEOUT_S = 15
_LOCKED = (401, 403)


class Unreachable(InputError):
    """No answer, a server error or a rate limit, all of which may be transient."""


@dataclass(frozen=True)
class Description:
    # What the server states of one replica, as columns of the run table.
    columns: dict[str, Any]
    # Its independent replicas.
    engines: int
    # The name that requests must use. None if /v1/models did not answer.
    served_name: str | None
    # Names this start of the server.
    sweep: str
    # Comparing with this scrape shows a restart, after which the description may no longer hold.
    first_scrape: Metrics


class LiveServer:
    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = _base_url(url)
        self.api_key = header_value(API_KEY_VARIABLE, api_key)
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        self._client = httpx.Client(headers=headers, timeout=_TIMEOUT_S)

    def close(self) -> None:
        self._client.close()

    def without_key(self, text: str) -> str:
        return redacted(text, self.api_key)

    def metrics(self, *, patient: bool = False) -> Metrics:
        """With `patient`, it asks again a few times after a transient fault."""
        response = (self._get_patiently if patient else self.get)("/metrics")
        if not response.is_success:
            raise self._refusal("/metrics", response)
        try:
            metrics = parse_metrics(
                redacted(response.text, self.api_key, is_data=True), f"{self.url}/metrics"
            )
        except InputError as error:
            raise InputError(
                f"{self.without_key(str(error))}. Is this vLLM itself, started without --disable-log-stats?"
            ) from None
        if not by_engine(metrics):
            raise InputError(f"{self.url}/metrics has no vllm:generation_tokens_total")
        return metrics

    def describe(
        self, metrics: Metrics, given: Mapping[str, Any], *, sends_load: bool = False
    ) -> Description:
        """`given` has the columns that the user has set, so that they need not come from the server."""
        listed = self._json("/v1/models", may_be_locked=not sends_load).get("data")
        model = Record(listed[0] if isinstance(listed, list) and listed else {}, "/v1/models")
        if model.text("id") is None and sends_load:
            raise InputError(f"{self.url}/v1/models lists no model: give the address of vLLM itself")
        version = self._json("/version").text("version")
        if model.text("id") is None and "model" not in given:
            warn(
                "/v1/models is closed, so the model is saved as /metrics names it, which may be an alias. "
                f"Add --set model=NAME, or put the server's key in {API_KEY_VARIABLE}"
            )
        if version is None and "engine" not in given:
            warn("the server does not tell its version, so engine is blank; add --set engine='vllm VERSION'")
        k = len(metrics.accepted_by_position)
        columns = {
            "model": model.text("root", "id") or next(iter(metrics.models), None),
            "engine": engine_name("vllm", version, f"{datetime.now(UTC):%Y-%m}") if version else None,
            **metrics.cache_columns,
            **known({"max_model_len": model.number("max_model_len")}),
            "k": k,
            "method": None if k else "none",
        }
        columns |= _configured(self._json("/server_info?config_format=json").part("vllm_config"))
        # The engines that /metrics shows are independent, unless they turn out to be a mixture's ranks.
        replica = ToolRun(self.url, columns | {ENGINES: metrics.engines if metrics.engines > 1 else None})
        join_ranks(replica, load_catalogue(), given)
        if ROLE in replica.values:
            raise InputError(
                f"{self.url} is only the {replica.values[ROLE]} half of a replica; benchmark its "
                "router with `vllm bench serve`, and import the result"
            )
        started = start_time(metrics)
        moment = datetime.now(UTC) if started is None else datetime.fromtimestamp(started, UTC)
        return Description(
            columns=replica.values,
            engines=replica.values.get(ENGINES, 1),
            served_name=model.text("id"),
            sweep=f"start-{moment:%Y%m%d-%H%M%S.%f}"[:-3],
            first_scrape=metrics,
        )

    def _json(self, path: str, *, may_be_locked: bool = True) -> Record:
        """Empty for a route that the server does not have. A fault raises, so as not to be taken for that."""
        response = self._get_patiently(path)
        is_locked = response.status_code in _LOCKED
        if is_transient(response.status_code) or (is_locked and not may_be_locked):
            raise self._refusal(path, response)
        try:
            text = redacted(response.text, self.api_key, is_data=True) if response.is_success else "{}"
            return Record(json.loads(text), f"{self.url}{path}")
        except (ValueError, RecursionError):
            return Record({}, path)

    def _get_patiently(self, path: str) -> httpx.Response:
        for pause_s in RETRY_PAUSES_S:
            with suppress(Unreachable):
                if not is_transient((response := self.get(path)).status_code):
                    return response
            time.sleep(pause_s)
        return self.get(path)

    def get(self, path: str) -> httpx.Response:
        try:
            return self._client.get(self.url + path)
        except httpx.RequestError as error:
            cause = self.without_key(str(error) or type(error).__name__)
            raise Unreachable(f"cannot reach {self.url}: {cause}") from None

    def _refusal(self, path: str, response: httpx.Response) -> InputError:
        message = f"{self.url}{path} answered {response.status_code}"
        if response.is_server_error:
            return Unreachable(message)
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            return Unreachable(f"{message}: {RATE_LIMITED}")
        if response.status_code in _LOCKED:
            cause = "it refused the API key" if self.api_key else "it needs an API key"
            return InputError(f"{message}: {cause}. Put the server's key in {API_KEY_VARIABLE}")
        return InputError(f"{message}: give the address of vLLM itself, not of a gateway or a redirect")


def _base_url(url: str) -> str:
    parsed = checked_url(url, "http://127.0.0.1:8000")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise InputError(f"give the URL without a password or a query. An API key goes in {API_KEY_VARIABLE}")
    return str(parsed).rstrip("/?#").removesuffix("/v1")


def _configured(config: Record) -> dict[str, Any]:
    """From /server_info, which only a server started with VLLM_SERVER_DEV_MODE=1 has."""
    arguments: dict[str, Any] = {}
    for part in ("scheduler_config", "cache_config", "parallel_config", "model_config"):
        arguments |= section if isinstance(section := config.get(part), dict) else {}
    columns = server_arguments(arguments | known({"speculative_config": config.get("speculative_config")}))
    if not arguments.get("quantization"):
        columns["precision"] = unquantised_precision(config.text("model_config.dtype"))
    if "kv_cache_dtype" in columns:
        columns["kv_cache_dtype"] = canonical_value("kv_cache_dtype", columns["kv_cache_dtype"])
    # /metrics has these two, for this very server.
    return known(columns | {"k": None, ENGINES: None})

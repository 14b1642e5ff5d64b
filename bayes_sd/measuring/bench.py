"""One run of `vllm bench serve`, in a process of its own."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayes_sd.errors import InputError
from bayes_sd.files import decode, user_path
from bayes_sd.measuring.loads import BenchLoad
from bayes_sd.measuring.server import Description, LiveServer, Unreachable
from bayes_sd.measuring.workload import Workload
from bayes_sd.readers.metrics.scrape import Metrics

# How often the server is asked for progress during a run.
POLL_S = 2.0
# vLLM's client waits six hours for a server that hangs.
SILENCE_LIMIT_S = 60.0
# How much of a failed client's output is shown: the end of a traceback.
_LAST_LINES, _LONGEST_LINE = 4, 400
_OURS = (
    *("--base-url", "--host", "--port", "--model", "--served-model-name"),
    *("--num-prompts", "--request-rate", "--max-concurrency", "--ramp-up-strategy"),
    *("--result-dir", "--result-filename", "--append-result", "--percentile-metrics", "--metric-percentiles"),
)


def find_vllm(vllm: str | Path) -> str:
    # As a Path, ./vllm would lose its dot and be looked for on PATH.
    program = shutil.which(user_path(vllm) if str(vllm).startswith("~") else vllm)
    if program is None:
        raise InputError(
            f"cannot find the command {str(vllm)!r}, whose `bench serve` sends the load. Install vLLM in any "
            "environment and give --vllm PATH, or use --watch, which needs none"
        )
    return program


def check_bench_args(bench_args: Sequence[str]) -> None:
    for argument in bench_args:
        if (option := argument.partition("=")[0].replace("_", "-")) in _OURS:
            raise InputError(
                f"{option} cannot be passed to `vllm bench serve`: `measure` sets it for each run"
            )


@contextmanager
def _cleaning_up_when_ended() -> Iterator[None]:
    """By default SIGTERM, and the SIGHUP of a dropped SSH connection, end Python without any cleanup."""

    def leave(number: int, _: object) -> None:
        for each in ending:  # A second signal must not cut the cleanup short.
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    is_main = threading.current_thread() is threading.main_thread()
    known = (getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name))
    # A signal that the caller handles, or ignores as under nohup, is left to them.
    ending = [number for number in known if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in ending:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in ending:
            signal.signal(number, signal.SIG_DFL)


def _end(process: subprocess.Popen[bytes]) -> None:
    """With its children, since the command may be a script around the real client."""
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()


@dataclass(frozen=True)
class Bench:
    program: str
    server: LiveServer
    description: Description
    workload: Workload

    def run(self, load: BenchLoad, requests: int, on_scrape: Callable[[Metrics], None]) -> Any:
        """Send `requests` in all, with `load` on each engine. Returns the parsed result file."""
        # Prompts and answers may be private, so they are kept no longer than the run.
        with (
            _cleaning_up_when_ended(),
            tempfile.TemporaryDirectory(prefix="bayes-sd-") as name,
            tempfile.TemporaryFile() as log,
        ):
            folder = Path(name)
            # The key goes by the environment, since anyone can list a command line. A key meant for
            # OpenAI is replaced: the client would send it to this server.
            environment = os.environ | {"OPENAI_API_KEY": self.server.api_key}
            command = self._command(load, requests, folder)
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    process_group=0,
                )
            except OSError as error:
                raise InputError(f"cannot start {self.program}: {error.strerror}") from error
            try:
                self._wait(process, on_scrape)
            finally:
                _end(process)
                process.wait()
            try:
                return json.loads((folder / "result.json").read_bytes())
            except (OSError, ValueError):
                log.seek(0)
                raise self._failure(process.returncode, decode(log.read())) from None

    def _command(self, load: BenchLoad, requests: int, folder: Path) -> list[str]:
        # Values are joined to their options, so that none can be taken for an option itself.
        command = [self.program, "bench", "serve", "--backend=vllm"]
        # With a repeated seed, a run would find the prompts of an earlier one in the prefix cache.
        command.append(f"--seed={random.SystemRandom().randrange(2**31)}")
        if self.workload.prompts_jsonl:
            (folder / "prompts.jsonl").write_text(self.workload.prompts_jsonl, encoding="utf-8")
            command.append(f"--dataset-path={folder / 'prompts.jsonl'}")
        engines = self.description.engines
        return [
            *command,
            *self.workload.args,
            f"--base-url={self.server.url}",
            f"--model={self.description.columns['model']}",
            f"--served-model-name={self.description.served_name}",
            f"--num-prompts={requests}",
            f"--max-concurrency={load.concurrency * engines}"
            if load.concurrency
            else f"--request-rate={(load.rps or 0) * engines}",
            *("--percentile-metrics=ttft,tpot,itl,e2el", "--metric-percentiles=50,90,95,99"),
            "--disable-tqdm",
            *("--save-result", "--save-detailed", f"--result-dir={folder}", "--result-filename=result.json"),
        ]

    def _wait(self, process: subprocess.Popen[bytes], on_scrape: Callable[[Metrics], None]) -> None:
        last_answer = time.monotonic()
        while True:
            try:
                process.wait(POLL_S)
                return
            except subprocess.TimeoutExpired:
                pass
            try:
                on_scrape(self.server.metrics())
                last_answer = time.monotonic()
            except Unreachable:
                if time.monotonic() - last_answer > SILENCE_LIMIT_S:
                    raise

    def _failure(self, status: int, output: str) -> InputError:
        # The client starts by printing its arguments, and a --header among them may be a secret.
        lines = [line for line in output.splitlines() if line.strip() and "Namespace(" not in line]
        ending = "\n".join(
            f"  {self.server.without_key(line)[:_LONGEST_LINE]}" for line in lines[-_LAST_LINES:]
        )
        hint = ""
        if "No module named 'pandas'" in output:
            hint = "\nIt reads prompts with pandas: in vLLM's environment, `pip install pandas`"
        elif "get_tokenizer" in output:
            hint = "\nIt needs the model's tokenizer on this machine: add `-- --tokenizer NAME_OR_FOLDER`"
        return InputError(f"`vllm bench serve` gave no result (exit status {status}):\n{ending}{hint}")

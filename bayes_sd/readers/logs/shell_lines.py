"""Shell commands that start a server or a benchmark, as a log echoes them or a page quotes them."""

import re
from dataclasses import dataclass, field
from typing import Any

from bayes_sd.catalogue import model_basename
from bayes_sd.readers.logs.server_arguments import UNLESS_STATED, server_arguments, sglang_arguments
from bayes_sd.readers.records import known
from bayes_sd.runs.columns import snake_case

BENCHMARK = "benchmark"
# Among a command's hidden arguments: a shell variable that may hold any flags.
ANY_FLAGS = ""
# What a command starts: an engine, by its name in the run table, or a benchmark.
PROGRAMS = {
    "vllm serve": "vllm",
    "vllm.entrypoints.openai.api_server": "vllm",
    "vllm/vllm-openai": "vllm",
    "sglang.launch_server": "sglang",
    "sglang serve": "sglang",
    "trtllm-serve": "trtllm",
    "vllm bench serve": BENCHMARK,
    "benchmark_serving.py": BENCHMARK,
    "sglang.bench_serving": BENCHMARK,
    "sglang.benchmark.server_traffic": BENCHMARK,
}
# The last program on a line counts: `docker run IMAGE vllm bench serve` starts no server.
PROGRAM = re.compile(rf".*({'|'.join(map(re.escape, PROGRAMS))})([\w:@.-]*)(?:\s+serve\b)?(?=\s|\\|$)")
FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\{(?:[^{}]|\{[^{}]*\})*\}|[^\s`])+|`""")
_END = re.compile(r"`|\d?>.*|[|&;#].*")
_VARIABLE = re.compile(r"\$[\w{(@*]|\{\{|^<")
# Such a file may hold any setting, speculation included.
_SETTINGS_FILES = ("config", "extra_llm_api_options")
_SGLANG_ONLY = ("model_path", "context_length", "mem_fraction_static", "speculative_algorithm", "tp_size")


@dataclass(frozen=True)
class Command:
    program: str  # A value of PROGRAMS; blank for flags alone.
    arguments: dict[str, Any]
    # The arguments whose values are shell variables.
    hidden: frozenset[str] = field(default_factory=frozenset)

    def amended(self, flags: "Command") -> "Command":
        """Speculation is described whole, so new flags for it replace all the old."""
        replaces = any(name.startswith("spec") for name in flags.arguments)
        kept = {n: value for n, value in self.arguments.items() if not (replaces and n.startswith("spec"))}
        return Command(self.program, kept | flags.arguments, self.hidden | flags.hidden)

    @property
    def model(self) -> str | None:
        names = (self.arguments.get(name) for name in ("model", "model_path", "served_model_name"))
        path, other, served = (name if isinstance(name, str) else None for name in names)
        checkpoint = path or other
        # A folder on the server says no more than the same name without it.
        if checkpoint and served and model_basename(checkpoint) == model_basename(served):
            return served
        return checkpoint

    @property
    def engine(self) -> str:
        return self.program or ("sglang" if self.arguments.keys() & set(_SGLANG_ONLY) else "vllm")

    @property
    def is_whole(self) -> bool:
        """Whether a setting that it does not show is at its default."""
        return not self.hidden - {"model", "host", "port", "api_key"} and not (
            self.arguments.keys() & set(_SETTINGS_FILES)
        )

    def server_columns(self) -> dict[str, Any]:
        read = sglang_arguments if self.engine == "sglang" else server_arguments
        columns = read(self.arguments)
        names = (*self.arguments, *self.hidden)
        hides_any = ANY_FLAGS in self.hidden or self.arguments.keys() & set(_SETTINGS_FILES)
        if not hides_any and not any(name.startswith("spec") for name in names):
            columns["k"] = 0
        return known({"model": self.model}) | (UNLESS_STATED if self.is_whole else {}) | columns


def parse_command(program: str, text: str) -> Command | None:
    """From the text after the program's name. None where that is prose, and no command."""
    words: list[str] = []
    for word in _WORD.findall(text):
        if _END.fullmatch(word):
            break
        words += [] if word == "\\" else [word.rstrip(";")]
    if words and program != BENCHMARK and not FLAG.match(words[0]) and re.search(r"[/\d$]", words[0]):
        words.insert(0, "--model")
    if not words or not FLAG.match(words[0]):
        return None
    arguments: dict[str, Any] = {}
    hidden, name = set(), ""
    for word in words:
        if FLAG.fullmatch(word.partition("=")[0]):
            flag, equals, word = word.partition("=")
            name = snake_case(re.sub(r"^-sc\b", "speculative_config", flag))
            arguments[name] = True
            if not equals:
                continue
        if _VARIABLE.search(word):
            # After a switch, a variable is more likely to hold further flags than a value.
            is_switch = name.startswith(("enable", "disable", "enforce", "trust", "no_"))
            hidden.add(name if name and not is_switch else ANY_FLAGS)
            arguments.pop(name, None)
        elif name:
            arguments[name] = _unquoted(word)
        name = ""
    return Command(program, arguments, frozenset(hidden))


def image_version(text: str) -> str | None:
    """The version in the tag of vLLM's or SGLang's container image."""
    tag = re.search(r"(?:vllm-openai\S*|sglang):v(\d[\d.]*\d)", text)
    return tag[1] if tag else None


def _unquoted(word: str) -> str:
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return word[1:-1].replace('\\"', '"')
    return word

"""Finding results, servers and commands in a job's log or a page of notes, in one pass over any size."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bayes_sd.readers.logs import console
from bayes_sd.readers.logs.server_log import (
    ACCEPTANCE_LINE,
    API_VERSION,
    LOG_PHRASES,
    SGLANG_START,
    VLLM_START,
    AcceptanceCounts,
    LoggedStart,
    keywords,
)
from bayes_sd.readers.logs.shell_lines import (
    BENCHMARK,
    FLAG,
    PROGRAM,
    PROGRAMS,
    Command,
    image_version,
    parse_command,
)
from bayes_sd.readers.records import ToolRun
from bayes_sd.readers.tools import llama_benchy, random_lengths
from bayes_sd.runs.columns import REJECTION

_ENGINE_NAMES = {"vLLM": "vllm", "SGLang": "sglang", "TensorRT-LLM": "trtllm"}
_CLIENT_ARGUMENTS = (
    *("model", "num_prompts", *console.DATA_SET_ARGUMENTS),
    *("request_rate", "max_concurrency", "burstiness", "ramp_up_strategy"),
    *random_lengths.ARGUMENTS,
)
# Variables with which SGLang and TensorRT-LLM force acceptance.
_FORCING = ("SIMULATE_ACC_LEN=", "FORCE_NUM_ACCEPTED_TOKENS=")
_FORCED = re.compile(rf"(?:{'|'.join(_FORCING)})[\"']?[1-9]")
# Only lines with one of these are looked at, and those that follow them in a result or a command.
_PHRASES = (
    *(*LOG_PHRASES, *PROGRAMS, *_ENGINE_NAMES, *console.LOAD_LABELS, console.HEADING, llama_benchy.HEADING),
    *("Namespace(", "--", "## ", "RPS", "Model:", "Model*", "# Model", "Hardware", "gpu_name"),
    *("command:", "image:", *_FORCING),
)
_PHRASE = "|".join(re.escape(phrase).replace("\\ ", " ") for phrase in _PHRASES)
_LOG_PHRASE = re.compile("|".join(map(re.escape, LOG_PHRASES)))
_COLOUR = re.compile(r"(?:\x1b|\^\[|\\033|#033)\[[0-9;?]*[A-Za-z]")
_HEADING = re.compile(rf"= *{console.HEADING} *=")
_CLOSING = re.compile(r"={20,}[\s|]*$")
_LABEL = re.compile(r"[\s*#>-]*(Model|Hardware|gpu_name)\**(?::\**\s*(.*)|\s*$)")
_VERSION = re.compile(rf"\s*[-*] \**({'|'.join(_ENGINE_NAMES)})\**:?\** v?(\d+\.\d[\w.]*)\s*$")
_RATE = re.compile(r"(?<![\d.])(\d{1,6}(?:\.\d+)?) ?RPS|^#+ Rate (\d{1,6}(?:\.\d+)?)\s*$")
_IMAGE = re.compile(r"\s*image:\s*\S*?(vllm|sglang)\S*?(?::v(\d[\d.]*\d)\S*)?\s*$")
_GPU = re.compile(r"(?:NVIDIA|AMD) .*?(?= GPUs?\b| on | unified|[,(|]|\.?\s*$)")
_BARE_GPU = re.compile(
    r"(?:RTX[ -]?|[A-Z]{1,2})\d{1,4}[A-Z]?(?:[ -](?:SXM\d?|PCIe|NVL|\d+GB))*", re.IGNORECASE
)
_GPU_COUNT = re.compile(r"^\d+ ?[x×*] ?|\(.*|(?: ?[×*]| x) ?\d+$|\bGPUs?\b")
_LONGEST_LABEL = 200
_MODEL_NAME = re.compile(r"(?=.*[A-Za-z])(?=.*[\d/])[\w./-]+")
# A server's lines may fall inside a result, but not this many in a row.
_MOST_LINES_BETWEEN_FIELDS = 200
_MOST_COMMAND_LINES = 200
# Lines are cut here. The longest with a use, vLLM's settings, has a few thousand characters.
_LONGEST_LINE = 60_000


@dataclass
class Launch:
    """One server, known from its own log or from the command that started it."""

    line: int
    logged: LoggedStart | None = None
    command: Command | None = None
    version: str | None = None
    # Equal services of one Compose file share the load.
    copies: int = 1
    # Given as flags alone, so the model is the page's.
    is_flags_only: bool = False


@dataclass
class Printed:
    """One result, or one table of llama-benchy's, with what stood above it."""

    line: int
    launch: Launch | None
    labels: dict[str, str]
    client: console.Client
    fields: dict[str, Any] = field(default_factory=dict)
    table: list[str] = field(default_factory=list)
    acceptance: AcceptanceCounts | None = None
    prefix_hit_rate: float | None = None
    is_closed: bool = False
    runs: list[ToolRun] = field(default_factory=list)


@dataclass
class _OpenCommand:
    """A command whose further lines may still follow."""

    launch: Launch
    program: str  # Blank for flags alone.
    lines: list[str]
    in_compose: bool = False
    is_comment: bool = False


class Scan:
    def __init__(self) -> None:
        self.results: list[Printed] = []
        self.launches: list[Launch] = []
        self.benchmarks: list[tuple[int, Command]] = []
        self._number = 1
        self._labels: dict[str, str] = {}
        self._printed: dict[str, Any] = {}
        self._rate: float | None = None
        self._image: tuple[str, str | None] | None = None
        self._last_whole_command: Command | None = None
        self._announced_version: tuple[str, str] | None = None
        # What the next line may continue.
        self._open_label: str | None = None
        self._open_result: Printed | None = None
        self._lines_since_field = 0
        self._open_command: _OpenCommand | None = None

    def read(self, pieces: Iterable[str]) -> "Scan":
        """Each piece ends with a whole line."""
        for piece in pieces:
            self._read_piece(piece.replace("\N{NO-BREAK SPACE}", " "))
        self._end_command()
        return self

    def _read_piece(self, text: str) -> None:
        # Arrow's regular expressions find the few lines of interest several times faster than Python's.
        lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").flatten()
        first, count = self._number, len(lines) - text.endswith("\n")
        wanted = pc.indices_nonzero(pc.match_substring_regex(lines, _PHRASE)).to_pylist()
        index = 0
        for start in (0, *wanted):
            if start < index:
                continue
            for index in range(start, count):
                self._number = first + index
                self._read_line(lines[index].as_py(), is_whole=index + 1 < len(lines))
                if not (self._open_result or self._open_command or self._open_label):
                    break
            index += 1
        self._number = first + len(lines) - 1

    def _read_line(self, whole: str, *, is_whole: bool) -> None:
        # A progress bar redraws its line, and what follows the last redraw is what a terminal shows.
        line = whole.rstrip().rpartition("\r")[2][:_LONGEST_LINE]
        if "\x1b" in line or "^[" in line or "033[" in line:  # Far quicker than the search itself.
            line = _COLOUR.sub("", line).rstrip()
        if ACCEPTANCE_LINE in line or _LOG_PHRASE.search(line):  # The first test is quicker, and finds most.
            self._end_command()
            self._read_log_line(line)
            return
        if _FORCED.search(line) and not line.lstrip().startswith("#"):
            self._labels[REJECTION] = "synthetic"
        if self._continues_command(line):
            return
        if _HEADING.search(line):
            self._begin_result()
        elif self._open_result and self._continues_result(self._open_result, line, is_whole=is_whole):
            return
        elif llama_benchy.HEADING in line and "|" in line:
            self._begin_result().table.append(line)
        elif "Namespace(" in line and re.search("request_rate=|max_concurrency=", line):
            self._printed = {
                name: value for name, value in keywords(line).items() if name in _CLIENT_ARGUMENTS
            }
        elif any(label in line for label in console.LOAD_LABELS):
            console.read_field(line.rstrip("."), self._printed)
        elif not self._begins_command(line):
            self._read_label(line)

    def _read_log_line(self, line: str) -> None:
        # This line comes just before the arguments of the start that it belongs to.
        if announced := API_VERSION.search(line):
            self._announced_version = announced[1], line
            return
        logged = self.launches[-1].logged if self.launches else None
        is_start = VLLM_START in line or SGLANG_START in line
        if logged is None or is_start:
            logged = LoggedStart()
            if is_start or not self.launches:
                self.launches.append(Launch(self._number))
            self.launches[-1].logged = logged
        if self._announced_version and ACCEPTANCE_LINE not in line:
            logged.version, self._announced_version = self._announced_version, None
        logged.add(line)

    def _begin_result(self) -> Printed:
        launch = self.launches[-1] if self.launches else None
        client = console.Client(self._printed, rate_in_heading=self._rate)
        result = Printed(self._number, launch, dict(self._labels), client)
        if launch and launch.logged:
            result.acceptance, launch.logged.recent = launch.logged.recent, AcceptanceCounts()
            result.prefix_hit_rate = launch.logged.values.get("prefix_hit_rate")
        self.results.append(result)
        self._open_result, self._open_label, self._lines_since_field, self._printed = result, None, 0, {}
        return result

    def _continues_result(self, result: Printed, line: str, *, is_whole: bool) -> bool:
        if result.table:
            if "|" in line:
                result.table.append(line)
                return True
        elif _CLOSING.search(line) or line.strip().startswith("```"):
            result.is_closed = True
        elif "Namespace(" in line or PROGRAM.match(line):
            pass
        elif not is_whole and not re.search(r"\.\d\d$", line):
            return True  # The file ends inside this line's figure.
        else:
            found: dict[str, Any] = {}
            # A label that comes again is the next benchmark's.
            if not (
                console.read_field(line, found) and any(isinstance(result.fields.get(n), str) for n in found)
            ):
                is_field = console.read_field(line, result.fields)
                self._lines_since_field = 0 if is_field else self._lines_since_field + 1
                if self._lines_since_field < _MOST_LINES_BETWEEN_FIELDS:
                    return True
        self._open_result = None
        return result.is_closed

    def _begins_command(self, line: str) -> bool:
        launch, bare = Launch(self._number), line.lstrip("# \t")
        is_comment = line.lstrip().startswith("#")
        if line.lstrip().startswith("image:"):
            image = _IMAGE.match(line)
            self._image = (image[1], image[2]) if image else None
        elif found := PROGRAM.match(line):
            launch.version = image_version(line)
            # A server whose command is commented out was not started.
            if not is_comment or PROGRAMS[found[1]] == BENCHMARK:
                self._open_command = _OpenCommand(launch, PROGRAMS[found[1]], [line[found.end() :]])
        elif self._image and line.lstrip().startswith("command:"):
            engine, launch.version = self._image
            listed = re.sub(r"""^\s*[>|]-?|^\s*\[["']|["'],\s*["']|["']\]\s*$""", " ", line.partition(":")[2])
            self._open_command = _OpenCommand(launch, engine, [listed], in_compose=True)
        elif bare.startswith("--") and FLAG.match(bare):
            self._open_command = _OpenCommand(launch, "", [bare], is_comment=is_comment)
        return self._open_command is not None

    def _continues_command(self, line: str) -> bool:
        if self._open_command is None:
            return False
        text, lines, in_compose = line.strip(), self._open_command.lines, self._open_command.in_compose
        is_unfinished = lines[-1].endswith("\\") or (
            "".join(lines).count("'") % 2 == 1 and "'{" in "".join(lines)
        )
        if in_compose and text.startswith("- "):
            text, is_unfinished = text[2:].strip().strip("\"'"), True
        is_first_in_compose = in_compose and not "".join(lines).strip() and not text.endswith(":")
        if len(lines) < _MOST_COMMAND_LINES and (is_unfinished or is_first_in_compose or FLAG.match(text)):
            lines.append(text)
            return True
        self._end_command()
        return False

    def _end_command(self) -> None:
        if self._open_command is None:
            return
        ended, self._open_command = self._open_command, None
        launch, program = ended.launch, ended.program
        text = " ".join(line.removesuffix("\\") for line in ended.lines)
        if inner := PROGRAM.match(text):  # After the image or `command:`, the program may be named itself.
            program, text = PROGRAMS[inner[1]], text[inner.end() :]
        command = parse_command(program, text)
        if command is None:
            return
        if program == BENCHMARK:
            self.benchmarks.append((launch.line, command))
        elif command.program:
            self._add_launch(launch, command, in_compose=ended.in_compose)
        elif not command.arguments.keys() & {"num_prompts", "request_rate", "max_concurrency"}:
            self._add_flags(launch, command, is_comment=ended.is_comment)

    def _add_launch(self, launch: Launch, command: Command, *, in_compose: bool) -> None:
        last = self.launches[-1] if self.launches else None
        launch.command = command
        follows_at_once = last is not None and not (self.results and self.results[-1].line > last.line)
        if in_compose and last and follows_at_once and _but_port(last.command) == _but_port(command):
            last.copies += 1
        else:
            self.launches.append(launch)
        self._last_whole_command = command

    def _add_flags(self, launch: Launch, flags: Command, *, is_comment: bool) -> None:
        """Flags alone amend the last command. If they repeat one of its flags, they replace them all."""
        if self.launches and self.launches[-1].logged:
            return  # In a log they are a help text or part of a message.
        base = self._last_whole_command
        repeats = base and any(base.arguments.get(name) == value for name, value in flags.arguments.items())
        if base and (is_comment or not repeats):
            launch.command = base.amended(flags)
        elif base or "model" in flags.arguments:
            model = {"model": base.model} if base and base.model else {}
            launch.command = Command("", model | flags.arguments, flags.hidden)
            launch.is_flags_only = "model" not in flags.arguments
        else:
            return
        self.launches.append(launch)

    def _read_label(self, line: str) -> None:
        if self._open_label and line.strip() and not line.startswith("#"):
            self._set_label(self._open_label, line)
        if line.strip():
            self._open_label = None
        if line.startswith("##"):
            self._rate = None
        if rate := _RATE.search(line):
            self._rate = float(rate[1] or rate[2])
        elif version := _VERSION.match(line):
            self._labels[_ENGINE_NAMES[version[1]]] = version[2]
        elif label := _LABEL.match(line):
            column = "model" if label[1] == "Model" else "hardware"
            if label[2]:
                self._set_label(column, label[2])
            elif line.startswith("#"):
                self._open_label = column

    def _set_label(self, column: str, text: str) -> None:
        text = text.strip(" `*")
        if column == "model" and _MODEL_NAME.fullmatch(text):
            self._labels[column] = text
        elif column == "hardware":
            self._labels[column] = gpu_in(text)


def gpu_in(text: str) -> str:
    """The GPU's own name, from words such as "8 × NVIDIA H200 GPUs on one node". Blank if there is none."""
    text = " ".join(text[:_LONGEST_LABEL].split())
    found = _GPU.search(text) or _BARE_GPU.fullmatch(_GPU_COUNT.sub("", text).strip())
    return found[0].strip() if found else ""


def _but_port(command: Command | None) -> dict[str, Any]:
    return (command.arguments if command else {}) | {"port": None}

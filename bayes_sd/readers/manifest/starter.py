"""A manifest to start from, with the values that an import could not find and a mapping for unknown files."""

import json
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from itertools import count
from pathlib import Path

from bayes_sd.catalogue import Catalogue
from bayes_sd.errors import InputError
from bayes_sd.files import encodable, replacing
from bayes_sd.readers.manifest.proposal import Proposal
from bayes_sd.runs.columns import SIZE_COLUMNS, column_of
from bayes_sd.runs.review import Finding, Review

_HEAD = """\
# What the files do not say. Fill in a line and remove its #, then add --manifest with this file's name.
# A value fills blanks only. To leave an entry's files out, add skip = true to it.
"""
_NEEDED = ("model", "hardware", "k", "input_tokens", "output_tokens", "rps")
_LINES = {
    "hardware": ['hardware = ""  # such as "H100"'],
    "model": ['model = ""  # such as "Qwen/Qwen3-8B"'],
    "params_b": [
        'model_config = ""  # the path of its config.json; or else give its size:',
        "params_b =  # in billions",
        "active_params_b =  # for a mixture of experts, with experts and experts_per_token",
    ],
    "k": ["k =  # draft tokens in a round; 0 for no speculation", 'method = ""  # if k is above 0'],
    "method": ['method = ""  # such as "eagle3", "mtp", "ngram" or "draft_model"'],
    "rps": ["concurrency =  # of a closed loop; or else:", "rps =", 'arrivals = "poisson"  # or "constant"'],
}
_GPU_WORD = re.compile(
    r"(?<![a-z\d])((?:rtx|pro|rtx[-_]?pro)[-_]?\d{4}|(?:g?[abh]|[lv])\d{2,3}s?|[lt]4|mi\d{3}x)(?:x\d)?(?![a-z\d])"
)


def is_for_one_model(review: Review, gap: Finding) -> bool:
    """Whether --set cannot fill the gap, because it would also rename or resize the other models."""
    return gap.column in ("model", *SIZE_COLUMNS) and len(set(review["model"])) > 1


def value_entries(
    review: Review, gaps: list[Finding], paths: Sequence[Path | None], catalogue: Catalogue
) -> str:
    """Blank if the same few values would serve every file, for which --set is simpler."""
    guess = cache(partial(_hardware_lines, catalogue=catalogue))
    # By the folder, where each needs its own entry, and then the entry's lines.
    entries: dict[tuple[str, ...], dict[Path, None]] = defaultdict(dict)
    for gap in gaps:
        for row in gap.rows.tolist() if gap.remedy else ():
            if (path := paths[row]) is None:
                continue
            folder, lines = "", [f"# {line}" for line in _lines_for(gap.column)]
            if gap.column == "hardware":
                lines = guess(path) or lines
            elif gap.column in SIZE_COLUMNS:
                lines.insert(0, f"# The size of {review['model'][row]!r}")
            else:  # A folder usually holds the runs of one server.
                folder, lines = str(path.parent), [f"# In {path.parent.name!r}", *lines]
            entries[folder, *lines][path] = None
    folders = {path.parent for path in paths if path}
    gpus = {lines for lines in entries if "hardware =" in lines[-1]}
    if not entries or not (
        len(folders) > 1 or len(gpus) > 1 or any(is_for_one_model(review, gap) for gap in gaps)
    ):
        return ""
    in_folder = _in_folders(filter(None, paths))
    return "".join(_entry(list(files), in_folder, lines) for (_, *lines), files in entries.items())


def mapping_entries(proposals: Mapping[Path, Proposal], others: list[Path], given: Collection[str]) -> str:
    """Files with the same fields share an entry, which shows the values of the first."""
    alike = defaultdict(list)
    for path, proposal in proposals.items():
        alike[proposal.records, *((heading, f.path) for heading, f in proposal.fields.items())].append(path)
    in_folder, entries = _in_folders([*proposals, *others]), []
    for files in alike.values():
        records, fields = proposals[files[0]]
        found = set(map(column_of, (*fields, *given)))
        found |= {"rps"} if "concurrency" in found else set()
        lines = [f"# {line}" for column in _NEEDED if column not in found for line in _lines_for(column)]
        lines += [f"records = {_quoted(records)}"] if records else []
        lines += ["[runs.fields]  # proposed from the fields' names: check each one"]
        lines += [f"{heading} = {_quoted(field.path)}  # {field.remark}" for heading, field in fields.items()]
        entries.append(_entry(files, in_folder, lines))
    return "".join(entries)


def offer_starter(path: Path | None, mappings: str, values: str = "") -> list[str]:
    """Save the entries as a manifest, and say what to do with it."""
    if path is None or not mappings + values:
        return []
    try:
        saved = _save(_HEAD + mappings + values, path)
    except (InputError, OSError) as error:
        return [f"What these files do not say goes in a manifest, but none could be started here: {error}"]
    task = "To read the unknown files, check the mapping in" if mappings else "To give these by file, fill in"
    return [f"{task} {saved} and add --manifest {shlex.quote(str(saved))}"]


def _lines_for(column: str) -> list[str]:
    return _LINES.get(column, [f"{column} ="])


def _in_folders(paths: Iterable[Path]) -> dict[Path, set[Path]]:
    in_folder = defaultdict(set)
    for path in paths:
        for folder in path.parents:
            in_folder[folder].add(path)
    return in_folder


def _entry(files: list[Path], in_folder: dict[Path, set[Path]], lines: list[str]) -> str:
    return "\n".join(["", "[[runs]]", _files_line(files, in_folder), *lines, ""])


def _hardware_lines(path: Path, catalogue: Catalogue) -> list[str]:
    """From the file's name, or else that of the nearest folder that names one GPU."""
    for part in reversed(path.parts):
        if len(words := set(_GPU_WORD.findall(part.lower()))) == 1:
            word = re.sub(r"[-_]|rtx(?=[-_]?pro)", "", words.pop())
            spelled = re.sub(r"^pro", "rtx pro ", word)
            if gpu := catalogue.gpu(spelled):
                return [f"hardware = {json.dumps(gpu.name)}  # guessed from the path: check it"]
            return [f'# hardware = ""  # the path says {word}']
    return []


def _files_line(files: list[Path], in_folder: dict[Path, set[Path]]) -> str:
    """A folder stands for its files where all of its runs are meant."""
    wanted = set(files)

    def widest(path: Path) -> Path:
        whole = [
            folder for folder in path.parents if folder.name not in ("", "..") and in_folder[folder] <= wanted
        ]
        return whole[-1] if whole else path

    globs = [_glob(path) for path in dict.fromkeys(map(widest, files))]
    if len(globs) == 1:
        return f"files = {globs[0]}"
    return "files = [\n" + "".join(f"    {glob},\n" for glob in globs) + "]"


def _glob(path: Path) -> str:
    shown = Path(os.path.abspath(path)) if ".." in path.parts else path  # noqa: PTH100
    return _quoted(re.sub(r"[{}*\\]", "?", shown.as_posix()))


def _quoted(text: str) -> str:
    return json.dumps(encodable(text).replace("\x7f", "?"), ensure_ascii=False)


def _save(text: str, path: Path) -> Path:
    """Under the next free name, since the user may have edited an earlier one."""
    for number in count(1):
        target = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        if not os.path.lexists(target):
            with replacing(target) as scratch:
                scratch.write_text(text, encoding="utf-8")
            break
        if target.is_file() and target.read_bytes() == text.encode():
            break
    return target

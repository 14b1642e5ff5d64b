"""Finding a model's config.json: in a file, in a folder, or on the Hugging Face Hub."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from bayes_sd.catalogue.architecture import entry_from_config
from bayes_sd.catalogue.entries import Entry
from bayes_sd.catalogue.spellings import model_basename
from bayes_sd.errors import InputError
from bayes_sd.files import read_text, user_path

HUB_PREFIX = "hf:"
MAX_CONFIG_BYTES = 16 * 2**20
# NVIDIA's ModelOpt checkpoints declare their quantisation in a file of its own.
_CONFIG, _QUANTISATION = "config.json", "hf_quant_config.json"


def is_config(source: str | Path) -> bool:
    text = str(source)
    # Path.is_dir raises on a long name.
    return text.startswith(HUB_PREFIX) or text.endswith(".json") or os.path.isdir(user_path(source))  # noqa: PTH112


def checkpoint_behind(source: str | Path) -> str:
    """The Hugging Face id or the folder that a config belongs to, or else the name of its file."""
    if str(source).startswith(HUB_PREFIX):
        return str(source).removeprefix(HUB_PREFIX)
    path = _config_file(source)
    return str(path.parent) if path.name == _CONFIG else path.stem


def _config_file(source: str | Path) -> Path:
    path = user_path(source).absolute()
    return path / _CONFIG if os.path.isdir(path) else path  # noqa: PTH112


def read_config(source: str | Path) -> tuple[str, Entry]:
    """The model's name and its catalogue entry. Only "hf:ORG/NAME" uses the network."""
    name, is_on_hub = checkpoint_behind(source), str(source).startswith(HUB_PREFIX)
    path = _downloaded(name) if is_on_hub else _config_file(source)
    document = _document(path, str(source))
    if path.name == _CONFIG and (beside := path.with_name(_QUANTISATION)).is_file():
        document = {"quantization_config": _document(beside, str(beside)).get("quantization")} | document
    entry = entry_from_config(document, str(source)) | {"source": _CONFIG}
    return model_basename(name), entry | ({"checkpoint": name} if is_on_hub else {})


def _document(path: Path, source: str) -> dict[str, Any]:
    content = read_text(path, MAX_CONFIG_BYTES, "a config.json")
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source}: not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise InputError(f"{source}: not a model's config.json")
    return document


def _downloaded(checkpoint: str) -> Path:
    """Into the user's Hugging Face cache, with the token of `hf auth login`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        path = Path(hf_hub_download(checkpoint, _CONFIG))
    except Exception as error:  # Its HTTP library, and so the kinds of error, differ between releases.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise InputError(
            f"cannot get the config.json of {checkpoint!r} from Hugging Face: {cause} "
            "Check the name; a gated model needs `hf auth login`. Or give the path of the file"
        ) from error
    with suppress(EntryNotFoundError, HfHubHTTPError):  # Most checkpoints have none.
        hf_hub_download(checkpoint, _QUANTISATION)
    return path

"""A model's size from its Hugging Face config.json, as columns of a run table or for the catalogue."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from bayes_sd.catalogue import Catalogue
from bayes_sd.catalogue.config_files import read_config
from bayes_sd.catalogue.spellings import llm_key
from bayes_sd.errors import InputError
from bayes_sd.runs.columns import SIZE_COLUMNS


def read_model_config(source: Path) -> dict[str, float]:
    """From the file, its folder, or "hf:ORG/NAME"."""
    entry = read_config(source)[1]
    return {column: entry[column] for column in SIZE_COLUMNS if column in entry}


def with_served_models(catalogue: Catalogue, models: Iterable[str], config: str | Path | None) -> Catalogue:
    """With the architecture of each unlisted model: from the config that the user set, or in its folder."""
    unlisted = [model for model in set(models) if not catalogue.llm(model) and llm_key(model)]
    for model in unlisted:
        # Two folders of one name would become one model.
        if sum(llm_key(other) == llm_key(model) for other in unlisted) > 1:
            continue
        if config is not None:
            catalogue = catalogue.extended({model: config})
        elif os.path.isfile(f"{model}/config.json"):  # noqa: PTH113 (Path's raises on a long name)
            with suppress(InputError):  # The runs then give its size themselves.
                catalogue = catalogue.extended({model: model})
    return catalogue

"""The options of every command that reads runs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import click

from bayes_sd.cli.case_options import together
from bayes_sd.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from bayes_sd.catalogue import Catalogue

STARTER = "bayes-sd-manifest.toml"
# Those that `load_runs` takes, under the same names.
input_options = together(
    click.option(
        "--set",
        "set",
        multiple=True,
        metavar="COLUMN=VALUE",
        help="A value for runs whose file does not give one, such as hardware=H100. Repeatable.",
    ),
    click.option("--pattern", metavar="PATTERN", help="Take columns from each path: '{model}/k{k}/*.json'."),
    click.option("--manifest", metavar="FILE", help="A TOML file of values for groups of files."),
    click.option(
        "--catalogue",
        multiple=True,
        metavar="FILE",
        help="A TOML file that adds LLMs, GPUs and drafters, or changes their figures. Repeatable.",
    ),
)


def take_inputs(options: dict[str, Any]) -> dict[str, Any]:
    """Takes the `input_options` out of a command's."""
    return {name: options.pop(name) for name in ("set", "pattern", "manifest", "catalogue")}


def load_runs(
    paths: Sequence[str | PathLike[str]],
    *,
    complete: bool = True,
    verbose: bool = False,
    set: Iterable[str] = (),
    pattern: str | None = None,
    manifest: str | None = None,
    catalogue: Iterable[str] = (),
) -> tuple[pd.DataFrame, Catalogue]:
    from bayes_sd.catalogue import load_catalogue
    from bayes_sd.readers import read_runs

    loaded = load_catalogue(*catalogue)
    runs = read_runs(
        paths,
        set=parse_settings(set),
        pattern=pattern,
        manifest=manifest,
        catalogue=loaded,
        complete=complete,
        verbose=verbose,
        starter=STARTER,
    )
    return runs, loaded


def parse_settings(settings: Iterable[str], *, may_blank: bool = False) -> dict[str, str]:
    """With `may_blank`, for a command whose settings replace values, `COLUMN=` empties a column."""
    values: dict[str, str] = {}
    for setting in settings:
        name, equals, value = (part.strip() for part in setting.partition("="))
        if may_blank and equals and not value:
            value = "n/a"
        if not name or not value:
            raise InputError(f"--set {setting}: write COLUMN=VALUE, such as --set hardware=H100")
        if "=" in value and "," in value:
            raise InputError(f"--set {setting}: give each column its own --set")
        if values.setdefault(name, value) != value:
            raise InputError(
                f"--set gives {name} twice; use --pattern or --manifest for values that differ by file"
            )
    return values

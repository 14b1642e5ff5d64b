"""Writing a table so that a spreadsheet shows its text as text."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_sd.errors import InputError
from bayes_sd.files import replacing

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def to_csv_text(frame: pd.DataFrame, *, delimiter: str = ",") -> str:
    """CSV with exact numbers. Text that would run as a formula gets an apostrophe, as a guard."""
    cells = frame.astype(object).map(_csv_cell, na_action="ignore").rename(columns=_csv_cell)
    text: str = cells.to_csv(index=False, sep=delimiter, lineterminator="\n")
    return text


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return repr(float(cell)).removesuffix(".0")
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else str(cell)


def write_table(frame: pd.DataFrame, path: str | Path) -> None:
    """Write .xlsx, .parquet or .tsv, by the path's suffix, and otherwise CSV."""
    suffix = Path(path).suffix.lower()
    if suffix in (".json", ".jsonl", ".yaml", ".yml", ".xls", ".ods", ".nc", ".toml"):
        raise InputError(f"cannot write {path}: a table is saved as .csv, .tsv, .xlsx or .parquet")
    with replacing(path) as scratch:
        if suffix == ".xlsx":
            _write_xlsx(frame, scratch)
        elif suffix == ".parquet":
            # A Parquet column has one type, and a user's own column may mix them.
            mixed = {name: "str" for name in frame if frame[name].dtype == object}
            frame.astype(mixed).rename(columns=str).to_parquet(scratch, index=False)
        else:
            text = to_csv_text(frame, delimiter="\t" if suffix == ".tsv" else ",")
            # Excel reads UTF-8 only behind a byte-order mark.
            scratch.write_bytes(text.encode("ascii" if text.isascii() else "utf-8-sig", "replace"))


def _write_xlsx(frame: pd.DataFrame, path: Path) -> None:
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    frame = frame.astype(dict.fromkeys(frame.select_dtypes("datetimetz"), "str"))  # Excel has no time zones.
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        frame.replace(ILLEGAL_CHARACTERS_RE, " ", regex=True).to_excel(writer, sheet_name="runs", index=False)
        for row in writer.sheets["runs"].iter_rows():
            for cell in row:
                # openpyxl takes "=…" for a formula and "#REF!" for an error.
                if cell.data_type in ("f", "e"):
                    cell.data_type = "s"

"""Carries the options of ``python -m fmha run`` into the program's processes."""

import atexit
import json
import os
import uuid
from pathlib import Path

from fmha.dispatch._record import Record, observers
from fmha.integrations import sdpa
from fmha.integrations._alias import put_first_on_path

_SDPA, _RECORDS = "FMHA_RUN_SDPA", "FMHA_RUN_RECORDS"


def arrange(routes_sdpa: bool, records: Path | None) -> None:
    """For the processes that this one starts."""
    if routes_sdpa:
        os.environ[_SDPA] = "1"
    if records is not None:
        records.mkdir(parents=True, exist_ok=True)
        os.environ[_RECORDS] = str(records.resolve())
    if routes_sdpa or records is not None:
        put_first_on_path(Path(__file__).resolve().with_name("_site"))


def start() -> None:
    """In one of those processes."""
    if os.environ.get(_SDPA):
        sdpa.install()
    if folder := os.environ.get(_RECORDS):
        record = Record()
        observers.append(record._observe)
        atexit.register(_save, record, Path(folder))


def _save(record: Record, folder: Path) -> None:
    if record.calls or record.left_to_torch:
        (folder / f"{uuid.uuid4().hex}.json").write_text(json.dumps(record.to_dict(), indent=1))

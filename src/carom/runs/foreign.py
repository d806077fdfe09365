"""The former names of `runs.imported`."""

from dataclasses import replace

from carom.runs.imported import ImportedImages, open_imported
from carom.runs.imported import ImportJob as ForeignJob
from carom.runs.inputs import DataSource, Inputs

__all__ = ["ForeignJob", "open_foreign"]


def open_foreign(source: DataSource, clean: Inputs, limited: bool) -> ImportedImages:
    return open_imported(source, replace(clean, reopen_whole=(lambda: clean.data) if limited else None))

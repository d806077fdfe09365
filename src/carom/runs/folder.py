"""The import path of `RunFolder` that the manual shows."""

from carom.store.folder import RunFolder as RunFolder

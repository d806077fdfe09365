"""Importing this registers all of carom's own parts."""

import pkgutil
from importlib import import_module

from carom.attacks import backward, estimators, inside, losses, rules, views, whitebox  # noqa: F401

for package in (estimators, inside, rules, views, whitebox):
    for module in pkgutil.iter_modules(package.__path__):
        import_module(f"{package.__name__}.{module.name}")

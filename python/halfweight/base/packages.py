"""Checks for optional packages."""

import importlib.util

from halfweight.errors import Error


def require_packages(option: str, *packages: str) -> None:
    """Refuses an option whose packages are missing, before any time is spent."""
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise Error(f"{option} needs {' and '.join(missing)}: pip install {' '.join(missing)}")

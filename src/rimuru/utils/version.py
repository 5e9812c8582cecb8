"""Which release of Rimuru this is."""

from importlib import metadata


def own_version() -> str:
    try:
        return metadata.version("rimuru")
    except metadata.PackageNotFoundError:  # run from a source tree
        return "unknown"

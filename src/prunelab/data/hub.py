"""Saying what to do when a data set does not load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prunelab.errors import InputError


@contextmanager
def reaching(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # `datasets` raises a dozen unrelated kinds
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        if Path(name).exists() or "No space left" in cause:
            raise InputError(f"Cannot read the data in {name}: {cause}") from error
        if "gated" in str(error):
            raise InputError(f"The data set {name} is gated. Accept its terms, then run `hf auth login`.") from error
        raise InputError(
            f"{name} is no file or folder, and the hub did not give it ({cause[:160]}). "
            "Check the name and the network, or give a local file."
        ) from error

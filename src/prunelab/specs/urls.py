"""What a server's URL may hold."""

from urllib.parse import urlsplit

KEY_VARIABLE = "PRUNELAB_API_KEY"  # no other key is sent, since any URL may be given


def check_url(url: str) -> None:
    """A URL is stored with the run, so it must hold no secret. The messages repeat none of it."""
    remedy = f"Leave it out, and put the server's key in the environment variable {KEY_VARIABLE}."
    address = url.partition("#")[0]
    if "?" in address:
        raise ValueError(f"A server's URL must not hold a query string (?...), since it is saved with runs. {remedy}")
    if "@" in address.partition("//")[2].partition("/")[0]:
        raise ValueError(f"A server's URL must not hold a user or password, since it is saved with runs. {remedy}")
    try:
        parts = urlsplit(address)
        is_valid = bool(parts.hostname) and parts.port != 0 and address.isprintable() and " " not in address
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("A server's URL needs a valid host and port, as in http://localhost:8000/v1.")

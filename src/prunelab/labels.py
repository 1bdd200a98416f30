"""The names of a run's parts, as results, notes and screens all show them."""

UNKNOWN_LANGUAGE = "und"


def in_language(language: str, label: str, separator: str = ", ") -> str:
    """Put a language before a label, unless the file named none."""
    return label if language == UNKNOWN_LANGUAGE else f"{language}{separator}{label}"


def set_name(language: str, suite: str) -> str:
    """Return the name that tells one part of a probe's data from the others."""
    return language if suite == "answers" else in_language(language, suite, " ")


def removed(sparsity: float) -> str:
    return f"{100 * sparsity:.3g}% removed"

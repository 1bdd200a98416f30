"""The questions that a spec names for calibration."""

from prunelab.data.questions.probe import ProbeData, load_sources
from prunelab.data.questions.sources import ReadSettings
from prunelab.specs.jobs import ProbeSpec, PruneSpec, ReadingSettings


def question_sources(spec: PruneSpec | ProbeSpec) -> list[str]:
    return spec.calibration_questions or ([spec.data] if isinstance(spec.data, str) else spec.data or [])


def asked_in(sources: list[str], settings: ReadingSettings) -> ProbeData:
    return load_sources(sources, ReadSettings(None, settings.encoding, settings.columns, settings.answer_key))


def calibration_passages(data, settings, *rest):  # type: ignore
    from prunelab.evaluate import splits

    return splits.calibration_passages(data, settings.calibration_samples, *rest)

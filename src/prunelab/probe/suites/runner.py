"""Delete this once the benchmarks have moved."""

BATCH_QUESTIONS = {"cpu": 48, "gpu": 128}
BATCH_PROMPTS = 128

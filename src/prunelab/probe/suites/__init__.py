"""What a probe asks a model: questions with answers, and prompts without."""

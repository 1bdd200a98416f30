"""Reading questions with answers, and prompts without."""

"""What a job on a language model will take, from its config alone: memory, disk and time."""

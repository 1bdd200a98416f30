"""The four jobs: a spec in, events and results out."""

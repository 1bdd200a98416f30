"""What each job returns and each event carries. `--json` is a result's dump."""

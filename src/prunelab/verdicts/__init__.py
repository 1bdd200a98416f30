"""From per-image and per-question results to intervals and verdicts."""

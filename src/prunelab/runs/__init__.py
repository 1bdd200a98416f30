"""Run folders, their events, and how their workers are placed on devices or on Slurm."""

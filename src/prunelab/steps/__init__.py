"""The steps that edit a model. Each is a module named in `specs.steps.STEPS`, whose `STEP` is its class."""

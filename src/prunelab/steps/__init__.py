"""The steps that edit a model. Each step's spec, in `specs.steps.STEPS`, names the class that implements it."""

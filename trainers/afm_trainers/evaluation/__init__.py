"""Measures models: the `evaluate` and `promote` stages, `afm eval`, `afm infer` and `afm score`."""

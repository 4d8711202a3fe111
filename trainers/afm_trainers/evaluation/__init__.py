"""Measures models: the `evaluate` and `promote` stages, `afm eval` and `afm infer`."""

"""The native dialect: a model is spoken to in its own chat template."""

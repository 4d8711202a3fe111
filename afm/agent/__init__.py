"""The agent loop, with its dialects and its tools. Serving, evaluation, RL and distillation all run it."""

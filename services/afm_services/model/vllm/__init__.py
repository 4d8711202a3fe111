"""The vLLM back end, over HTTP. vLLM itself is never imported."""

"""The job ledger: each batch job's queued items, the workers that hold them, and their results."""

"""Batch jobs: many small items, processed in this process or by Celery workers, and each counted once."""

"""Many small pieces of work, done in this process or by Celery workers, and counted once."""

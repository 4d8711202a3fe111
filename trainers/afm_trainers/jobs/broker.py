"""Celery over Valkey or Redis. Its one task invites a worker to a job, and names nothing else.

Items, leases and results are in the ledger. So a message that is lost or doubled does no harm, and nothing waits for
Celery's visibility timeout.
"""

import re
import ssl
from typing import Any

import kombu.exceptions
import redis
from celery import Celery
from pydantic import SecretStr

from afm.core.errors import Outage

TASK = "afm.attend"
_QUEUE = "afm"
_MAX_UNREAD = 1000
_SOCKET_SECONDS = 5


def celery_app(broker_url: SecretStr) -> Celery:
    url = re.sub("^valkey", "redis", broker_url.get_secret_value(), flags=re.IGNORECASE)
    app = Celery("afm", broker=url, set_as_current=False)
    app.conf.update(
        # Another application's CELERY_BROKER_URL outranks `broker`, but not these.
        broker_read_url=url,
        broker_write_url=url,
        accept_content=["json"],
        task_serializer="json",
        task_ignore_result=True,
        task_default_queue=_QUEUE,
        worker_enable_remote_control=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        # Left alone, kombu would not check the server's certificate.
        broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED} if url.lower().startswith("rediss") else False,
        broker_transport_options={"socket_timeout": _SOCKET_SECONDS, "socket_connect_timeout": _SOCKET_SECONDS},
    )
    return app


def invite(app: Celery, project: str, job: str, workers: int) -> None:
    """Blocks. The broker deals the invitations round the idle workers; unread ones do not pile up."""
    try:
        with app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            channel: Any = connection.default_channel
            unread = channel.queue_declare(_QUEUE).message_count
            for _ in range(min(workers, _MAX_UNREAD - unread)):
                app.send_task(TASK, (project, job), connection=connection, retry=False)
    except (kombu.exceptions.OperationalError, redis.RedisError, OSError) as error:
        raise Outage(f"Cannot use the broker at AFM_BROKER_URL: {error}") from None

"""Celery wakes the workers. A message says only "this queue has a job": the worker then claims
the oldest one from the records. So a spare message is harmless, and a lost one is easy to see."""

import socket
from typing import Any

import redis
from celery import Celery
from kombu.exceptions import KombuError
from kombu.transport import TRANSPORT_ALIASES
from kombu.transport import redis as kombu_redis

from opweld_worker.connection import TIMEOUT_SECONDS, connection_options, redis_errors
from opweld_worker.errors import UnavailableError
from opweld_worker.jobs import Jobs
from opweld_worker.settings import Settings

TASK = "opweld.run_next_job"
# An idle worker only listens, so without probes it would never notice that Redis's host is gone.
_KEEPALIVE: dict[str, Any] = {
    "socket_keepalive": True,
    "socket_keepalive_options": {
        socket.TCP_KEEPIDLE: 10,
        socket.TCP_KEEPINTVL: 5,
        socket.TCP_KEEPCNT: 3,
    },
}


def queue_name(arch: str) -> str:
    return f"opweld.{arch}"


class Broker:
    def __init__(self, client: redis.Redis, jobs: Jobs, settings: Settings) -> None:
        self._redis = client
        self._jobs = jobs
        self.app = _celery_app(connection_options(settings))

    def wake_workers(self) -> None:
        """Publishes a message for each queued job that has none."""
        for arch, queued in self._jobs.queue_lengths().items():
            with redis_errors():
                for _ in range(queued and queued - self._redis.llen(queue_name(arch))):
                    try:
                        self.app.send_task(TASK, args=[arch], queue=queue_name(arch))
                    except KombuError as error:
                        raise UnavailableError(f"cannot publish to Redis: {error}") from error


class _Channel(kombu_redis.Channel):  # type: ignore[misc]
    """Connects as redis-py reads the URL. Kombu reads it in its own way, and fails on options."""

    # With our other keys, so that one ACL pattern covers all.
    keyprefix_queue = "opweld:binding:%s"
    keyprefix_binding_permanent = "opweld:binding_permanent:%s"

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        options: dict[str, Any] = self.connection.client.transport_options["connection"]
        # Kombu derives a class from this one, to hear of lost connections.
        self.connection_class = options["connection_class"]
        return options | {"connection_class": super()._connparams(asynchronous)["connection_class"]}


class Transport(kombu_redis.Transport):  # type: ignore[misc]
    Channel = _Channel


_TRANSPORT = "opweld-redis"
TRANSPORT_ALIASES[_TRANSPORT] = f"{__name__}:Transport"


def _celery_app(options: dict[str, Any]) -> Celery:
    # Longer than the second for which a worker waits for a message.
    timeout = max(options.get("socket_timeout", 0), TIMEOUT_SECONDS)
    probes = {} if "path" in options else _KEEPALIVE
    app = Celery("opweld", set_as_current=False)
    app.conf.update(
        broker_transport=_TRANSPORT,
        # Only for Celery's log lines.
        broker_url=options.get("path") or options.get("host"),
        broker_port=options.get("port"),
        broker_transport_options={
            "connection": probes | options | {"socket_timeout": timeout},
            "max_retries": 0,
            # Leases do this job; acknowledgements would also fail on a full Redis.
            "ack_emulation": False,
        },
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_prefetch_multiplier=1,
        worker_disable_prefetch=True,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return app

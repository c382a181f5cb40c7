"""`opweld serve`: the API, one worker and, unless a Redis is named, a private one."""

import os
import signal
import sys
from contextlib import ExitStack

from opweld_service.api.server import listen, serve_api
from opweld_service.serve.housekeeping import housekeeping, private_store
from opweld_service.serve.parts import STOP_SECONDS, kept_running
from opweld_service.serve.private_redis import private_redis
from opweld_worker.processes import ProcessGroup
from opweld_worker.settings import Settings


def serve(settings: Settings) -> None:
    # Until the API takes over these signals, they unwind what has been started.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    with listen(settings) as listener, ExitStack() as stack:
        group = stack.enter_context(ProcessGroup())
        url = settings.redis_url
        if url is None:
            url = stack.enter_context(private_redis(group, settings))
            # All is on one disk, and Redis would write each file to it several times over.
            store = (
                {} if "store" in settings.model_fields_set else {"store": private_store(settings)}
            )
            settings = settings.model_copy(update={"redis_url": url, **store})
            stack.enter_context(housekeeping(settings))
        worker = [sys.executable, "-P", "-m", "opweld_service", "worker"]
        environment = os.environ | {
            "OPWELD_REDIS_URL": url.get_secret_value(),
            "OPWELD_DATA_DIR": str(settings.data_dir),
            "OPWELD_STORE": settings.store,
        }
        patience = settings.shutdown_seconds + STOP_SECONDS
        stack.enter_context(
            kept_running("the worker", lambda: group.start(worker, env=environment), patience)
        )
        serve_api(settings, listener)

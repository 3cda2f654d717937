"""The site's own command. Its exit status is its check, and its rate is how often it would run in an hour."""

import time

from linproof.core.children import Child, Children, Exit
from linproof.launch.targets import Place
from linproof.workloads.base import Workload
from linproof.workloads.measurement import OnMeasurement


class SiteCommand(Workload, frozen=True, kw_only=True):
    name = "command"
    unit = "runs/h"

    words: tuple[str, ...] = ()

    def start(self, place: Place, children: Children, on_measurement: OnMeasurement) -> Child:
        """Run the command once. There is no timeout, since it sends no messages."""
        from linproof.core.credentials.masking import credentials_in

        started, start = time.time(), time.monotonic()

        def on_exit(ending: Exit) -> None:
            seconds = time.monotonic() - start
            rate = None if ending.error else 3600 / seconds
            outcome = {"value": rate, "error": ending.error, "started": started, "seconds": seconds}
            on_measurement(self.measurement(place.gpus, hosts=place.hosts, **outcome))

        credentials = credentials_in([*self.words, *(f"{name}={value}" for name, value in place.environment.items())])
        return children.start(place.command(1, self.words), Child(on_exit=on_exit, credentials=credentials))

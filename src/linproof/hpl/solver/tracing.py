"""Recording a timeline. Without a trace, a span costs one call that does nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from linproof.backends.device import Device, Timestamp
from linproof.hpl.timeline import Activity, Span

_NOTHING = nullcontext()


class Tracer:
    """Records nothing."""

    def start(self) -> None:
        """Take the time from which the spans count."""

    def span(self, activity: Activity, step: int, flops: float = 0.0) -> AbstractContextManager[None]:
        """Time the work that the block puts in the current queue."""
        return _NOTHING

    def spans(self) -> list[Span]:
        """Return the timeline. The device must be idle."""
        return []


class RecordingTracer(Tracer):
    def __init__(self, device: Device) -> None:
        self._device = device
        self._recorded: list[tuple[Activity, int, int, Timestamp, Timestamp, float]] = []
        self.start()

    def start(self) -> None:
        self._recorded.clear()
        self._origin = self._device.timestamp()

    @contextmanager
    def span(self, activity: Activity, step: int, flops: float = 0.0) -> Iterator[None]:
        start = self._device.timestamp()
        yield
        self._recorded.append((activity, step, self._device.queue, start, self._device.timestamp(), flops))

    def spans(self) -> list[Span]:
        between, origin = self._device.seconds_between, self._origin
        return [
            Span(activity, step, queue, between(origin, start), between(origin, stop), flops)
            for activity, step, queue, start, stop, flops in self._recorded
        ]

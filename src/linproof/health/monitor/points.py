"""A metric, and one value of it."""

from typing import NamedTuple


class Metric(NamedTuple):
    name: str
    kind: str
    help: str


class Point(NamedTuple):
    metric: Metric
    labels: dict[str, str]
    value: float


def host_labels(host: str) -> dict[str, str]:
    """Return both spellings of the host label. dcgm-exporter renamed it, and dashboards use either."""
    return {"Hostname": host, "hostname": host}

"""`linproof monitor`."""

import os
import re
import signal
import sys
import time
from typing import Annotated, BinaryIO

from linproof.cli.parameters import command
from linproof.cli.streams import say
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.options import Option, Options, path
from linproof.core.options import seconds as parse_seconds
from linproof.core.overwriting import MOST_TEXT_BYTES, Kind, content_up_to, refuse_to_destroy, remove_own, replace_own
from linproof.core.streams import put, writing_to
from linproof.hardware.options import LONGEST_TIMEOUT_SECONDS, DriverTimeout
from linproof.health import check
from linproof.health.monitor import ganglia as to_ganglia
from linproof.health.monitor.exposition import Latest
from linproof.health.monitor.sampling import sample, ticks
from linproof.health.monitor.server import DEFAULT_ADDRESS, parse_address, serve
from linproof.health.options import PolicyFile
from linproof.health.site_policy import site_policy

_METRICS_OPENING = b"# HELP linproof_sample_timestamp_seconds "
_OTHERS_METRIC = re.compile(rb"(?m)^(?!(?:# HELP |# TYPE )?(?:linproof_|DCGM_FI_)|\Z)")


def _is_metrics(file: BinaryIO) -> bool:
    content = content_up_to(file, MOST_TEXT_BYTES)
    return content.startswith(_METRICS_OPENING) and not _OTHERS_METRIC.search(content)


METRICS = Kind("the metrics of `linproof monitor`", _is_metrics)


class MonitorOptions(Options, frozen=True, kw_only=True):
    listen: Annotated[
        str | None,
        Option(
            f"Serve the metrics here. Default, with no other output: {DEFAULT_ADDRESS}.",
            "[HOST:]PORT",
            lambda _, text: text,
        ),
    ] = None
    textfile: Annotated[
        str | None, Option("Write the metrics to this .prom file, for node_exporter.", "FILE", path)
    ] = None
    ganglia: Annotated[bool, Option("Send the metrics to Ganglia, through gmetric.")] = False
    gmond_conf: Annotated[str | None, Option("The configuration for gmetric. It implies --ganglia.", "FILE", path)] = (
        None
    )
    interval: Annotated[
        float, Option("The time between samples. Default: 30s.", "TIME", parse_seconds(LONGEST_TIMEOUT_SECONDS))
    ] = 30.0
    once: Annotated[
        bool, Option("Take one sample and exit. With no other output it goes to stdout.", excludes=("listen",))
    ] = False
    policy: PolicyFile = None
    timeout: DriverTimeout = None


@command(MonitorOptions)
def monitor(options: MonitorOptions) -> int:
    """Export this node's GPU readings and health, under dcgm-exporter's names."""
    listen, textfile, gmond_conf, once = options.listen, options.textfile, options.gmond_conf, options.once
    seconds, site = options.interval, site_policy(options.policy)
    driver_timeout = check.driver_timeout(site, options.timeout)
    ganglia, latest = options.ganglia or gmond_conf is not None, Latest(seconds)
    # gmetric would go on with its defaults, and send to a multicast group.
    if gmond_conf is not None and not (os.path.isfile(gmond_conf) and os.access(gmond_conf, os.R_OK)):
        raise bad_usage("--gmond-conf", f"{gmond_conf} cannot be read.", "Name the node's gmond.conf.")
    if textfile is not None:
        if os.path.exists(textfile or ".") and not os.path.isfile(textfile):
            raise bad_usage("--textfile", f"{textfile} is not a file.", "Name a .prom file in node_exporter's folder.")
        refuse_to_destroy("--textfile", textfile, METRICS, (options.policy, gmond_conf))
    if listen is not None or not (once or textfile or ganglia):
        host, port = parse_address(DEFAULT_ADDRESS if listen is None else listen)
        url = f"http://{f'[{host}]' if ':' in host else host}:{serve(host, port, latest.text)}/metrics"
        say(Finding("listening", "info", "monitor", f"Metrics are at {url}"))

    def publish(began: float) -> None:
        points = sample(site, driver_timeout)
        latest.update(points, time.monotonic() - began)
        if textfile:
            with writing_to(textfile):
                replace_own(textfile, METRICS, latest.text())
        if ganglia:
            to_ganglia.send(points, seconds, gmond_conf)

    if once:
        publish(time.monotonic())
        put(sys.stdout, b"" if textfile or ganglia else latest.text())
        return 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        for number, began in enumerate(ticks(seconds)):
            try:
                publish(began)
            except LinproofError as error:
                # At the start it is a mistake in the set-up. Later it is a full disk, say, which may pass.
                if number == 0:
                    raise
                say(*error.findings)
    finally:
        if textfile:
            # node_exporter would go on serving its last values.
            remove_own(textfile, METRICS)
    return 0

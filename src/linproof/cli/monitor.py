"""`linproof monitor`."""

import os
import signal
import sys
import time
from typing import Annotated

import typer

from linproof.cli import node_options
from linproof.cli.output_kinds import METRICS
from linproof.cli.overwriting import refuse_to_destroy, remove_own, replace_own
from linproof.cli.streams import put, say, writing_to
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.health import check
from linproof.health.monitor import ganglia as to_ganglia
from linproof.health.monitor.exposition import Latest
from linproof.health.monitor.sampling import sample, ticks
from linproof.health.monitor.server import DEFAULT_ADDRESS, parse_address, serve
from linproof.health.site_policy import site_policy


def monitor(
    listen: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help=f"Default, with no other output: {DEFAULT_ADDRESS}.")
    ] = None,
    textfile: Annotated[str | None, typer.Option(metavar="FILE", help="For node_exporter: a .prom file.")] = None,
    ganglia: Annotated[bool, typer.Option("--ganglia", help="Send to Ganglia, through gmetric.")] = False,
    gmond_conf: Annotated[str | None, typer.Option(metavar="FILE", help="For gmetric; implies --ganglia.")] = None,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between samples.")] = "30s",
    once: Annotated[bool, typer.Option("--once", help="One sample; with no other output, to stdout.")] = False,
    policy: node_options.PolicyFile = None,
    timeout: node_options.Timeout = None,
) -> None:
    """Export this node's GPU readings and health, under dcgm-exporter's names."""
    node_options.refuse_together({"--once": once, "--listen": listen})
    seconds, site = node_options.duration("--interval", interval) or 0, site_policy(policy)
    patience = check.patience(site, node_options.duration("--timeout", timeout))
    ganglia, latest = ganglia or gmond_conf is not None, Latest(seconds)
    # gmetric would go on with its defaults, and send to a multicast group.
    if gmond_conf is not None and not (os.path.isfile(gmond_conf) and os.access(gmond_conf, os.R_OK)):
        raise bad_usage("--gmond-conf", f"{gmond_conf} cannot be read.", "Name the node's gmond.conf.")
    if textfile is not None:
        if os.path.exists(textfile or ".") and not os.path.isfile(textfile):
            raise bad_usage("--textfile", f"{textfile} is not a file.", "Name a .prom file in node_exporter's folder.")
        refuse_to_destroy("--textfile", textfile, METRICS, (policy, gmond_conf))
    if listen is not None or not (once or textfile or ganglia):
        host, port = parse_address(DEFAULT_ADDRESS if listen is None else listen)
        url = f"http://{f'[{host}]' if ':' in host else host}:{serve(host, port, latest.text)}/metrics"
        say(Finding("listening", "info", "monitor", f"Metrics are at {url}"))

    def publish(began: float) -> None:
        points = sample(site, patience)
        latest.update(points, time.monotonic() - began)
        if textfile:
            with writing_to(textfile):
                replace_own(textfile, METRICS, latest.text())
        if ganglia:
            to_ganglia.send(points, seconds, gmond_conf)

    if once:
        publish(time.monotonic())
        return put(sys.stdout, b"" if textfile or ganglia else latest.text())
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

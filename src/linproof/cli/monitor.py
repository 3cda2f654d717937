"""`linproof monitor`."""

import os
import re
import signal
import sys
import time
from itertools import count
from typing import Annotated, BinaryIO

from linproof.cli.parameters import command
from linproof.cli.streams import print_findings
from linproof.core.errors import LinproofError, bad_usage
from linproof.core.finding import Finding
from linproof.core.options import Option, Options, path
from linproof.core.options import seconds as parse_seconds
from linproof.core.overwriting import MOST_TEXT_BYTES, Kind, content_up_to, refuse_to_destroy, remove_own, replace_own
from linproof.core.streams import put, writing_to
from linproof.hardware.options import LONGEST_TIMEOUT_SECONDS, DriverTimeout
from linproof.health.monitor import ganglia as to_ganglia
from linproof.health.monitor.jobs import FOLDER_VARIABLE
from linproof.health.monitor.prometheus import DEFAULT_ADDRESS, LatestSample, parse_address, serve
from linproof.health.monitor.sampling import Sampler
from linproof.health.options import PolicyFile
from linproof.health.passive import driver_timeout
from linproof.health.site_policy import site_policy

_METRICS_OPENING = b"# HELP linproof_sample_timestamp_seconds "
_FOREIGN_METRIC = re.compile(rb"(?m)^(?!(?:# HELP |# TYPE )?(?:linproof_|DCGM_FI_)|\Z)")


def _is_metrics(file: BinaryIO) -> bool:
    content = content_up_to(file, MOST_TEXT_BYTES)
    return content.startswith(_METRICS_OPENING) and not _FOREIGN_METRIC.search(content)


METRICS = Kind("the metrics of `linproof monitor`", _is_metrics)


class MonitorOptions(Options, frozen=True, kw_only=True):
    listen: Annotated[
        tuple[str, int] | None,
        Option(f"Serve metrics here. Default, with no other output: {DEFAULT_ADDRESS}.", "[HOST:]PORT", parse_address),
    ] = None
    textfile: Annotated[str | None, Option("Write a .prom file for node_exporter.", "FILE", path)] = None
    ganglia: Annotated[bool, Option("Send the metrics to Ganglia, through gmetric.")] = False
    gmond_conf: Annotated[str | None, Option("The gmond.conf for gmetric. It implies --ganglia.", "FILE", path)] = None
    interval: Annotated[
        float, Option("The time between samples. Default: 30s.", "TIME", parse_seconds(LONGEST_TIMEOUT_SECONDS))
    ] = 30.0
    once: Annotated[
        bool, Option("Take one sample and exit. With no other output it goes to stdout.", excludes=("listen",))
    ] = False
    hpc_job_mapping_dir: Annotated[
        str | None,
        Option(
            f"Take each GPU's jobs from dcgm-exporter's files here. Default: ${FOLDER_VARIABLE}, or else the Slurm "
            "jobs of its processes.",
            "DIR",
            path,
        ),
    ] = None
    no_jobs: Annotated[bool, Option("Leave out the label hpc_job.", excludes=("hpc_job_mapping_dir",))] = False
    policy: PolicyFile = None
    timeout: DriverTimeout = None


@command(MonitorOptions)
def monitor(options: MonitorOptions) -> int:
    """Export this node's GPU readings under dcgm-exporter's names, its RDMA ports, and its health."""
    listen, textfile, gmond_conf, once = options.listen, options.textfile, options.gmond_conf, options.once
    seconds, policy = options.interval, site_policy(options.policy)
    timeout = driver_timeout(policy, options.timeout)
    ganglia, latest = options.ganglia or gmond_conf is not None, LatestSample(seconds, timeout)
    job_folder = options.hpc_job_mapping_dir or os.environ.get(FOLDER_VARIABLE)
    sampler = Sampler(policy, timeout, print_findings, job_folder=job_folder, with_jobs=not options.no_jobs)
    # Without the file, gmetric would use its defaults and send to a multicast group.
    if gmond_conf is not None and not (os.path.isfile(gmond_conf) and os.access(gmond_conf, os.R_OK)):
        raise bad_usage("--gmond-conf", f"{gmond_conf} cannot be read.", "Name the node's gmond.conf.")
    if textfile is not None:
        if os.path.exists(textfile or ".") and not os.path.isfile(textfile):
            raise bad_usage("--textfile", f"{textfile} is not a file.", "Name a .prom file in node_exporter's folder.")
        refuse_to_destroy("--textfile", textfile, METRICS, (options.policy, gmond_conf))
    if listen is not None or not (once or textfile or ganglia):
        host, port = listen or parse_address("--listen", DEFAULT_ADDRESS)
        url = f"http://{f'[{host}]' if ':' in host else host}:{serve(host, port, latest.text)}/metrics"
        print_findings(Finding("listening", "info", "monitor", f"Metrics are at {url}"))

    def publish(began: float) -> None:
        sample = sampler.take()
        latest.update(sample.points_by_job, time.monotonic() - began)
        if textfile:
            with writing_to(textfile):
                replace_own(textfile, METRICS, latest.text())
        if ganglia:
            to_ganglia.send(sample.points, seconds, gmond_conf)

    if once:
        publish(time.monotonic())
        put(sys.stdout, b"" if textfile or ganglia else latest.text())
        return 0
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        for number in count():
            began = time.monotonic()
            try:
                publish(began)
            except LinproofError as error:
                # An error in the first sample is a mistake in the set-up. A later one, such as a full disk, may pass.
                if number == 0:
                    raise
                print_findings(*error.findings)
            # A late sample does not bring the next one forward.
            time.sleep(max(began + seconds - time.monotonic(), seconds / 10))
    finally:
        if textfile:
            # Otherwise node_exporter would keep serving the last values.
            remove_own(textfile, METRICS)
    return 0

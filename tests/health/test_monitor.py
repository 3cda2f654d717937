"""The exporter with its real clients, on loopback. The GPUs are stand-ins."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener
from xml.etree import ElementTree

import pytest
from monitoring import add_port, in_job, values
from nodes import HANGS, UNCORRECTED, Node, xid
from support import LINPROOF, TESTS, command, linproof, wait_for

from linproof.health.config.emitting import recipe
from linproof.health.monitor.prometheus import DEFAULT_ADDRESS, parse_address


def get(url):
    with contextlib.suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=5) as answer:
        return answer.read().decode()
    return ""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def started(*arguments, env=None, **options):
    with subprocess.Popen(arguments, env=os.environ | (env or {}), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def exporter(node, *options, interval="0.5"):
    arguments = LINPROOF, "monitor", "--listen=0", f"--interval={interval}", *options
    with started(*arguments, env=node.env, stderr=subprocess.PIPE) as process:
        yield re.search(r"http://127\.0\.0\.1:\S+", process.stderr.readline())[0], process


def test_dcgm_exporters_names_labels_and_units():
    node = Node({"used": 5 << 20, "QueryDeviceSupport": {"isSupportedDevice": 1}}, {"mig": 2, "UtilizationRates": None})
    node.log(xid(0, 13), xid(0, 13), xid(0, 31))
    text = node.linproof("monitor", "--once").stdout
    host = os.uname().nodename
    labels = {"gpu": 0, "UUID": "GPU-00000000-aaaa", "pci_bus_id": "00000000:E0:00.0", "device": "nvidia0"}
    labels |= {"modelName": "NVIDIA H100 80GB HBM3", "Hostname": host, "hostname": host}
    expected = {"DEV_POWER_USAGE": 71.5, "DEV_TOTAL_ENERGY_CONSUMPTION": 9e6, "DEV_FB_USED": 5, "DEV_SM_CLOCK": 345}
    expected |= {"DEV_XID_ERRORS": 31, "PROF_PIPE_TENSOR_ACTIVE": 0.5, "PROF_PCIE_TX_BYTES": 50 << 20}
    assert {name: values(text, f"DCGM_FI_{name}", **labels)[0] for name in expected} == expected
    assert "# TYPE DCGM_FI_DEV_PCIE_REPLAY_COUNTER counter\n" in text
    assert values(text, "DCGM_FI_DEV_GPU_UTIL", gpu=1) == []
    assert len(values(text, "DCGM_FI_DEV_FB_FREE", gpu=1, GPU_I_PROFILE="1g.10gb")) == 2
    assert values(text, "linproof_xids_total", code=13, kind="application") == [2]
    assert (
        values(text, "linproof_gpu_info", serial="1650001")
        == values(text, "linproof_gpu_clock_event", gpu=0, reason="idle")
        == [1]
    )


@pytest.mark.slow
def test_nvlink_bandwidth_is_dcgms_rate_since_the_previous_sample():
    node = Node({"field 138": 9_000_000, "field 139": 1_000_000})

    def sample():
        text = node.linproof("monitor", "--once").stdout
        return values(text, "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL"), values(text, "linproof_gpu_nvlink_bytes_total")

    assert sample() == ([], [10_000_000 << 10])
    node.become({"field 138": 12_000_000, "field 139": 4_000_000}, seconds_later=30)
    assert sample() == ([200], [16_000_000 << 10])
    node.become({}, seconds_later=30)
    assert sample() == ([], [0])


@pytest.mark.timing
def test_prometheus_scrapes_it_and_alerts_until_the_fault_clears(program):
    name = 'odd "name"\\\n'
    node, port = Node({"Name": name, "pids": [70]}, UNCORRECTED), free_port()
    add_port(node, "mlx5_0")
    in_job(node, 70, 41)

    def query(expression):
        answer = get(f"http://127.0.0.1:{port}/api/v1/query?{urlencode({'query': expression})}")
        return answer and json.loads(answer)["data"]["result"]

    Path("alerts.yml").write_text(linproof("config", "--emit=alerts").stdout)
    with exporter(node) as (url, _):
        scraping = [{"job_name": "gpu", "static_configs": [{"targets": [url.split("/")[2]]}]}]
        every = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        settings = {"global": every, "rule_files": ["alerts.yml"], "scrape_configs": scraping}
        Path("prometheus.yml").write_text(json.dumps(settings))
        options = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"
        with started(program("prometheus"), *options, stderr=subprocess.DEVNULL):
            [alert] = wait_for(lambda: query('ALERTS{alertstate="firing"}'))
            assert (alert["metric"]["alertname"], alert["metric"]["serial"]) == ("GpuFault", "1650001")
            [heat] = query('DCGM_FI_DEV_GPU_TEMP{gpu="0"}')
            assert (heat["metric"]["modelName"], heat["metric"]["hpc_job"], heat["value"][1]) == (name, "41", "35")
            node.log(xid(0, 13))
            node.become({"CurrentClocksEventReasons": 4, "pids": [70]}, {})
            wait_for(lambda: query("ALERTS") == [] and query("increase(DCGM_FI_DEV_ECC_SBE_VOL_TOTAL[1h])"))
            for panel in json.loads(linproof("config", "--emit=dashboard").stdout)["panels"]:
                for target in panel["targets"]:
                    expression = re.sub(r"\$\w+", ".*", target["expr"])
                    wait_for(lambda expression=expression: query(expression), 10)


@pytest.mark.slow
def test_promtool_accepts_the_rules_and_their_tests(program):
    Path("alerts.yml").write_text(linproof("config", "--emit=alerts").stdout)
    shutil.copy(TESTS / "health/alerts_test.yml", ".")
    for arguments in ("check rules alerts.yml", "test rules alerts_test.yml"):
        done = command(program("promtool"), *arguments.split())
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_panels_show_a_gpu_once_while_jobs_come_and_go(program):
    # Job 1 runs for minutes 10 to 29, and job 2 for minutes 20 to 39. Each reading rises by 1 a minute.
    spans = {"": "0+1x9 stale _x29 40+1x30", "1": "_x10 10+1x19 stale", "2": "_x20 20+1x19 stale"}
    inputs, checks = [], []
    for panel in json.loads(recipe("dashboard", None))["panels"]:
        expression = re.sub(r"\$\w+", ".*", panel["targets"][0]["expr"])
        for name in re.findall(r"DCGM_\w+", expression):
            for job, span in spans.items():
                inputs.append({"series": f'{name}{{gpu="0", hpc_job="{job}"}}', "values": span})
            at, value = ("70m", 60) if "increase" in expression else ("25m", 25e6 if "1e6" in expression else 25)
            checks.append(
                {"expr": expression, "eval_time": at, "exp_samples": [{"labels": '{gpu="0"}', "value": value}]}
            )
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    Path("panels.yml").write_text(json.dumps({"tests": tests}))
    done = command(program("promtool"), "test", "rules", "panels.yml")
    assert (done.returncode, len(checks)) == (0, 6), done.stdout + done.stderr


@pytest.mark.timing
def test_scrapes_answer_while_a_call_is_stuck_and_never_with_old_readings():
    node = Node({}, {})
    add_port(node, "mlx5_0")
    with exporter(node, "--timeout=3") as (url, _):
        wait_for(lambda: values(get(url), "DCGM_FI_DEV_GPU_TEMP") == [35, 35])
        node.become({}, HANGS)
        stale = wait_for(lambda: values(text := get(url), "linproof_sample_stale") == [1] and text)
        assert ("DCGM" in stale, values(stale, "linproof_rdma_port_up")) == (False, [1])
        stuck = wait_for(lambda: values(text := get(url), "linproof_gpu_up") == [1, 0] and text)
        assert (values(stuck, "DCGM_FI_DEV_GPU_TEMP"), values(stuck, "linproof_driver_stuck")) == ([35], [1])
        stale = wait_for(lambda: values(text := get(url), "linproof_sample_stale") == [1] and text)
        assert values(stale, "linproof_finding", id="driver-stuck") == [1]
        node.become({}, {})
        wait_for(lambda: values(get(url), "linproof_findings", severity="fail") == [0])


@pytest.mark.slow
def test_between_samples_it_holds_no_gpu_open():
    node = Node({})
    node.env["STAND_IN_DEVICE"] = str(device := node.root / "dev/nvidia0")

    def holders():
        return command("find", "/proc", "-maxdepth", 3, "-path", "/proc/*/fd/*", "-lname", device).stdout.split()

    with exporter(node, interval="1h") as (url, _):
        wait_for(lambda: values(get(url), "linproof_gpu_up"))
        assert holders() == []
        with open(device):
            assert len(holders()) == 1


@pytest.mark.slow
def test_a_textfile_is_updated_and_is_removed_when_the_monitor_exits():
    node, file = Node({}), Path("gpu.prom")
    with started(LINPROOF, "monitor", f"--textfile={file}", "--interval=0.2", env=node.env) as process:
        wait_for(file.exists)
        node.become({"lost": True})
        wait_for(lambda: values(file.read_text(), "linproof_gpu_up", UUID="GPU-00000000-aaaa") == [0])
    assert (process.returncode, file.exists()) == (0, False)
    assert node.linproof("monitor", "--textfile=absent/gpu.prom").returncode == 1


@pytest.mark.slow
def test_gmond_shows_the_values(program):
    port = free_port()
    Path("gmond.conf").write_text(
        'globals { daemonize = no\n setuid = no\n mute = no\n deaf = no }\ncluster { name = "test" }\n'
        f"udp_send_channel {{ host = 127.0.0.1\n port = {port} }}\n"
        + "".join(f"{kind}_channel {{ bind = 127.0.0.1\n port = {port} }}\n" for kind in ("udp_recv", "tcp_accept"))
    )

    def shown():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as connection:
            root = ElementTree.fromstring(connection.makefile("rb").read())
            return {"": None} | {metric.get("NAME"): metric for metric in root.iter("METRIC")}

    node = Node({}, UNCORRECTED)
    add_port(node, "mlx5_0")
    with started(program("gmond"), "--conf=gmond.conf", "--foreground", stderr=subprocess.DEVNULL):
        wait_for(shown)
        assert node.linproof("monitor", "--once", "--gmond-conf=gmond.conf").returncode == 0
        metrics = wait_for(lambda: "rdma_mlx5_0_1_receive_errors" in (metrics := shown()) and metrics)
    expected = {"gpu0_temp": 35, "gpu1_power": 71.5, "gpu1_ecc_uncorrected": 2, "gpu_findings_fail": 1}
    expected |= {"rdma_mlx5_0_1_up": 1, "rdma_mlx5_0_1_rate": 50e9, "rdma_mlx5_0_1_symbol_errors": 3}
    assert {name: float(metrics[name].get("VAL")) for name in expected} == expected
    assert (metrics["gpu0_temp"].get("UNITS"), metrics["gpu0_temp"].get("DMAX")) == ("C", "70")
    assert node.linproof("monitor", "--once", "--gmond-conf=absent.conf").returncode == 2


@pytest.mark.parametrize(
    ("text", "address"),
    [(DEFAULT_ADDRESS, ("127.0.0.1", 9400)), ("80", ("127.0.0.1", 80)), ("[::1]:9", ("::1", 9)), ("n1:9", ("n1", 9))],
)
def test_it_listens_on_loopback_unless_told_otherwise(text, address):
    assert parse_address("--listen", text) == address


def test_a_port_that_is_taken_is_an_error_with_its_fix():
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = linproof("monitor", f"--listen={server.getsockname()[1]}")
    assert (done.returncode, "dcgm-exporter" in done.stderr) == (1, True)

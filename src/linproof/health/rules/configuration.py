"""Rules for a node's firmware and system software: against the policy's values, and among its own GPUs and NICs."""

from linproof.core.text import name_hosts
from linproof.hardware.configuration import LABELS, Setting
from linproof.health.drift import DRIFT, differences_within, evidence_of
from linproof.health.drift_fixes import FIXES, TO_READ
from linproof.health.like_nodes import OF_PARTS, Node, applies_to, unread
from linproof.health.rules.views import NOT_IN_FILE, Absent, Answers, Fault, Measured, NodeView, NotAsked, Rule, Unknown
from linproof.policy.pins import NODE_KEYS, lacking_options, pinned, satisfies

_REQUIRED = {"memory": "at least {} GiB", "kernel-options": "with {}"}


def _require_read(view: NodeView, node: Node, name: str) -> None:
    if reason := unread(node, name):
        raise Absent(reason, TO_READ.get(name, "")) if view.is_live else Absent(NOT_IN_FILE)


def _judge_pin(name: str, settings: list[Setting], wanted: object) -> Answers:
    if name == "kernel-options":
        assert isinstance(wanted, tuple)
        lacking = " ".join(lacking_options(settings[0], wanted))
        yield Measured(f"without {lacking}" if lacking else "with all")
        if lacking:
            yield Fault(f"{name}-differs", "fail", f"The kernel command line lacks {lacking}.", FIXES[name])
        return
    yield Measured(", ".join(dict.fromkeys(each.value for each in settings)))
    wrong = [each for each in settings if not satisfies(each, wanted)]
    expected = " or ".join(wanted) if isinstance(wanted, tuple) else wanted
    expected = f"at least {wanted:g} GiB" if name == "memory" else expected
    for value in dict.fromkeys(each.value for each in wrong):
        parts = name_hosts([each.part for each in wrong if each.value == value])
        evidence = f"The {LABELS[name]}{parts and f' on {parts}'} is {value}, and the policy expects {expected}."
        yield Fault(f"{name}-differs", "fail", evidence, f"{FIXES[name]} If this is intended, correct the policy.")


def _pin(name: str) -> Rule[NodeView]:
    def rule(view: NodeView) -> Answers:
        if (wanted := pinned(view.policy, name)) is None:
            raise NotAsked("The policy does not say.")
        node = Node(view.host, view.machine)
        if view.policy.gpus == 0 and not applies_to(node, name):
            raise NotAsked("The policy gives this node no GPU, and it has no RDMA adapter.")
        if settings := node.settings.get(name):
            yield from _judge_pin(name, settings, wanted)
        _require_read(view, node, name)

    return Rule(rule, keys={NODE_KEYS[name]: _REQUIRED.get(name, "{}")}, source="/sys and /proc")


def _demanded_of_parts(view: NodeView) -> list[str]:
    return [name for name in view.site_policy.cluster.same_settings if name in OF_PARTS]


def _same_within(view: NodeView) -> Answers:
    """Compare the node's own GPUs and NICs. Other rules warn of the settings in which its GPUs differ."""
    node, cluster = Node(view.host, view.machine), view.site_policy.cluster
    demanded = [name for name in _demanded_of_parts(view) if applies_to(node, name)]
    for name in dict.fromkeys((*demanded, *{"nic-firmware"} - set(cluster.differing_settings))):
        for found in differences_within(node, name):
            yield Fault(f"drift-{name}", "fail" if name in demanded else "warn", evidence_of(found), FIXES[name])
    for name in demanded:
        _require_read(view, node, name)
    if demanded:
        yield Measured("the same")
    elif cluster.same_settings:
        raise Unknown("One node cannot show that nodes are the same. A check or a burn of several does.")
    else:
        raise NotAsked("The policy does not say.")


def _stated(view: NodeView) -> str:
    if not (names := _demanded_of_parts(view)):
        return ""
    node = Node(view.host, view.machine)
    listed = ", ".join(name for name in names if applies_to(node, name))
    return listed and f"{listed}: the same within the node"


_CHECK_NAMES = {"cpu": "cpu-model", "memory": "host-memory-size"}
PINS = {_CHECK_NAMES.get(name, name): _pin(name) for name in NODE_KEYS if name != "driver"}
RULES = {**PINS, DRIFT: Rule(_same_within, stated=_stated, source="NVML and /sys")}

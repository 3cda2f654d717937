"""The one rule that nvidia-healthmon's INI file has and a policy has not."""

from linproof.policy.healthmon_file import Link
from linproof.policy.site import names_model
from linproof.rules.health.links import RESEAT
from linproof.rules.health.views import Answers, Fault, GpuView, Measured, NotAsked, Unknown


def exact_link(links: dict[str, Link], view: GpuView) -> Answers:
    names = sorted((name for name in links if names_model(name, view.gpu)), key=len)
    if not names or links[names[-1]] == (None, None):
        raise NotAsked("The INI file does not say.")
    for wanted, what in zip(links[names[-1]], ("generation", "width"), strict=True):
        if wanted is None:
            continue
        if (most := getattr(view.readings, f"pcie_max_{what}")) is None:
            raise Unknown(f"The driver does not give its PCIe link's {what}.")
        yield Measured(f"{what} {most}")
        if most != wanted:
            evidence = f"Its PCIe link's greatest {what} is {most}, and the INI file expects {wanted:g}."
            yield Fault(f"pcie-{what}", "fail", evidence, RESEAT if most < wanted else "Correct the INI file.")

"""Writing an HPL.dat that netlib reads as linproof does."""

from linproof.hpl.dat import layout as layout
from linproof.hpl.dat.record import Dat


def format_dat(dat: Dat) -> str:
    ps, qs = zip(*dat.grids, strict=True)
    values: dict[layout.Field, tuple[float, ...]] = {
        layout.N: dat.ns,
        layout.NB: dat.nbs,
        layout.PMAP: (int(dat.pmap == "column"),),
        layout.P: ps,
        layout.Q: qs,
        layout.THRESHOLD: (dat.threshold,),
        layout.PFACT: dat.pfacts,
        layout.NBMIN: dat.nbmins,
        layout.NDIV: dat.ndivs,
        layout.RFACT: dat.rfacts,
        layout.BCAST: dat.bcasts,
        layout.DEPTH: dat.depths,
        layout.SWAP: (dat.swap,),
        layout.SWAP_THRESHOLD: (dat.swap_threshold,),
        layout.L1: (dat.l1,),
        layout.U: (dat.u,),
        layout.EQUIL: (dat.equil,),
        layout.ALIGN: (dat.align,),
    }
    device = {"stdout": 6, "stderr": 7}.get(dat.output, 8)
    rows = [
        (dat.output if device == 8 else "HPL.out", "output file name (if any)"),
        (str(device), "device out (6=stdout,7=stderr,file)"),
    ]
    for field in layout.REQUIRED + layout.TRAILING:
        if field.counted_as:
            rows.append((str(len(values[field])), f"# of values of {field.counted_as}"))
        # One blank apart: netlib loses its place after more.
        rows.append((" ".join(map(str, values[field])), field.label))
    header = "HPLinpack benchmark input file\nWritten by linproof plan\n"
    return header + "".join(f"{value:<12} {label}\n" for value, label in rows)

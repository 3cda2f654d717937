"""The block-cyclic deal of one dimension of the matrix."""

from typing import NamedTuple


class Axis(NamedTuple):
    """Rows (or columns), dealt `nb` at a time to `procs` processes, as process `me` sees them."""

    nb: int
    procs: int
    me: int

    def owner(self, block: int) -> int:
        return block % self.procs

    def owns(self, block: int) -> bool:
        return self.owner(block) == self.me

    def before(self, stop: int) -> int:
        """How many of the global indices below `stop` are mine: the local index at which `stop` falls."""
        rounds, rest = divmod(stop, self.nb * self.procs)
        return rounds * self.nb + min(max(rest - self.me * self.nb, 0), self.nb)

    def local(self, first: int, stop: int) -> slice:
        """My part of the global indices [first, stop), as local indices."""
        return slice(self.before(first), self.before(stop))

    def runs(self, stop: int) -> list[range]:
        """My global indices below `stop`, block by block."""
        starts = range(self.me * self.nb, stop, self.nb * self.procs)
        return [range(first, min(first + self.nb, stop)) for first in starts]

    def seen_by(self, process: int) -> "Axis":
        return self._replace(me=process)

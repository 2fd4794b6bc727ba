"""The least time that a call could take on a machine: arithmetic, or reading the weights."""

from dataclasses import dataclass

from triptych.benchmarking.records import Machine, Race


@dataclass(frozen=True)
class Limit:
    arithmetic: float  # seconds for the useful FLOPs, at the best rate of matrix products
    reading: float | None  # seconds to fetch the weights in float32, when decoding

    def seconds(self, share_in_16_bits: float = 0) -> float:
        """The two can overlap, so the slower decides."""
        return max(self.arithmetic, (self.reading or 0) * (1 - share_in_16_bits / 2))


def limit_of(race: Race, machine: Machine) -> Limit | None:
    """None unless the run was asked to measure both of the machine's rates."""
    products, memory = machine.best_rate, machine.read_bytes_per_second
    if not (products and memory and race.useful_flops and race.measure == "time"):
        return None
    reading = 4 * race.weights_read / memory if race.weights_read else None
    return Limit(race.useful_flops / products, reading)

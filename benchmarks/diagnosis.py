"""How often `triptych.check` names every cause of a port with several, from its output alone.

    python -m benchmarks.diagnosis --trials 100

Each trial draws any number of config choices and one to three other faults, all with different
causes. It counts as found only if the reported ids are exactly those, and nothing is unexplained.
"""

import argparse
import random
import statistics
import time

import triptych
from benchmarks import faulty_llamas
from benchmarks.faulty_ports import CHOICES, FAULTS, port

# In each pair, the first leaves the second with no effect on the output.
MASKED = [
    ("cross-attention to itself", "tokens times d_model in the encoder"),
    ("cross-attention to itself", "no residual in the encoder's feed-forward"),
    ("cross-attention to itself", "one value bias missing"),
    ("cross-attention to itself", "no mask in cross-attention"),
    ("cross-attention to itself", "source mask inverted"),
    ("cross-attention to itself", "source mask added"),
]


def draw(generator: random.Random) -> list[str]:
    others = [fault for fault in FAULTS if fault not in CHOICES]
    while True:
        faults = [choice for choice in CHOICES if generator.random() < 0.3]
        faults += generator.sample(others, generator.randint(1, 3))
        distinct = len({FAULTS[fault] for fault in faults}) == len(faults)
        if distinct and not any(set(pair) <= set(faults) for pair in MASKED):
            return faults


def draw_llama(generator: random.Random) -> list[str]:
    known = faulty_llamas.FAULTS
    while True:
        faults = generator.sample(list(known), generator.randint(1, 4))
        causes = {known[fault][0] for fault in faults}
        # A model with a relative bias has no rotation to get wrong.
        if len(causes) == len(faults) and (
            "relative-bias" not in causes or causes.isdisjoint(("rotary", "qk-norm"))
        ):
            return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--singles", action="store_true", help="try each fault alone instead")
    parser.add_argument("--llamas", action="store_true", help="use the faults of today's parts")
    options = parser.parse_args()
    generator = random.Random(options.seed)
    exact = wrong = named = planted = 0
    seconds = []
    causes = (
        {x: cause for x, (cause, _) in faulty_llamas.FAULTS.items()} if options.llamas else FAULTS
    )
    trials = [(draw_llama if options.llamas else draw)(generator) for _ in range(options.trials)]
    trials = [[fault] for fault in causes] if options.singles else trials
    for trial, faults in enumerate(trials, 1):
        start = time.process_time()
        if options.llamas:
            result = triptych.check(faulty_llamas.port(*faults), faulty_llamas.config_for(*faults))
        else:
            result = triptych.check(port(*faults))
        seconds.append(time.process_time() - start)
        expected, found = {causes[fault] for fault in faults}, {cause.id for cause in result.causes}
        named, planted = named + len(found & expected), planted + len(expected)
        wrong += bool(found - expected)
        if found == expected and not result.unexplained:
            exact += 1
            print(f"{trial}: found, in {seconds[-1]:.1f} s", flush=True)
        else:
            print(
                f"{trial}: {'+'.join(faults)}: missed {sorted(expected - found)}, wrongly named "
                f"{sorted(found - expected)}{', unexplained' * bool(result.unexplained)}",
                flush=True,
            )
    print(f"every cause and no other: {exact} of {len(trials)} ports")
    print(f"causes named: {named} of {planted}; ports with a wrong cause: {wrong}")
    print(f"CPU seconds: median {statistics.median(seconds):.1f}, longest {max(seconds):.1f}")


if __name__ == "__main__":
    main()

"""Fit the constants of the GEMM's cost model to this GPU, and print them.

The fit is to how a shape's configurations differ in time, and most of all those that are fastest
or that the model thinks so.
"""

import argparse
from typing import NamedTuple

import numpy
import torch
from scipy.optimize import least_squares
from tqdm import tqdm

from benchmarks import shapes
from tilekit.debug import timing
from tilekit.ops import choices, costs, gemms
from tilekit.ops.epilogues import Finish
from tilekit.ops.rates import HOPPER, Rates


class Sample(NamedTuple):
    problem: costs.Problem
    model: costs.Model
    nanoseconds: numpy.ndarray


def sample(shape, gpu, count):
    """Time the `count` choices that the model now thinks fastest."""
    inputs = timing.cold_inputs(shape.operands)
    (a, b), c = inputs[0], inputs[0][0].new_empty(shape.m, shape.n)
    problem = gemms.problem_of(a, b, c, [], Finish(), promote=False)
    every = [choice for kernel in choices.candidates(problem, gpu) for choice in kernel]
    estimates = costs.Model(every).nanoseconds(problem, gpu)[:, 0]
    tried = [every[i] for i in numpy.unique(estimates, return_index=True)[1][:count]]
    launches = {choice: gemms.bind_choice(a, b, c, [], Finish(), choice) for choice in tried}
    seconds = timing.compare(launches, [(*each, c) for each in inputs], rounds=3, pause=0.006)
    return Sample(problem, costs.Model(tried), 1e9 * numpy.array([*seconds.values()]))


def fit(samples, gpu):
    """Constants that the samples say little about stay near their present values."""
    start = numpy.log(HOPPER)

    def residuals(logarithms):
        rates, parts = Rates(*numpy.exp(logarithms)), [0.05 * (logarithms - start)]
        for problem, model, measured in samples:
            estimated = model.nanoseconds(problem, gpu, rates)[:, 0]
            errors, closeness = numpy.log(estimated / measured), measured.min() / measured
            common = numpy.average(errors, weights=closeness**2)
            weights = numpy.maximum(closeness, estimated.min() / estimated) ** 4
            parts += [(errors - common) * weights, [common / 2]]
        return numpy.concatenate(parts)

    found = least_squares(residuals, start, loss="soft_l1", f_scale=0.06, max_nfev=15)
    return Rates(*numpy.exp(found.x))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrate", description=__doc__)
    parser.add_argument("--shapes", type=int, default=420)
    parser.add_argument("--choices", type=int, default=30, help="how many to time for each shape")
    options, gpu = parser.parse_args(), costs.Gpu.of(torch.device("cuda"))
    # The benchmark's draw has another seed.
    drawn = [*shapes.draw(options.shapes, seed=1), *shapes.free(options.shapes // 3, seed=1)]
    rates = fit([sample(shape, gpu, options.choices) for shape in tqdm(drawn)], gpu)
    for name, value in rates._asdict().items():
        print(f"    {name}: float = {value:.3g}")


if __name__ == "__main__":
    main()

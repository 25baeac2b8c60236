import fnunsup as fu
from fnunsup.anomaly.outliers import dte
from tests.helpers import normal
from tests.laws.case import Case


def diffusion_time(lr, end):
    schedule = fu.models.noise_schedules.linear(20, start=0.01, end=end)
    return dte.algorithm(dte.mlp(3, [8], 4), fu.optim.adam(lr), schedule=schedule)


CASES = [Case("dte", diffusion_time, normal(0, 48, 3), {"lr": [1e-2], "end": [0.1, 0.2]}, batch_size=16)]

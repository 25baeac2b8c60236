from fnunsup.models import fabia
from tests.helpers import normal
from tests.laws.case import Case

x = normal(0, 40, 12)
x[:8, :4] += 4
x[6:16, 3:8] -= 3

CASES = [Case("fabia", lambda: fabia.algorithm(2), x, rises="bound", offset_free="bound")]

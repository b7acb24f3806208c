import torch

from confluir.conformance import case
from tests.conformance.faulty_backend import FAULTS

for length, fault in enumerate(FAULTS, 2):
    case(lambda length=length: (lambda x: x + 1, (torch.zeros(length),)), name=fault)

import torch

from tests.helpers import assert_matches_eager


def test_common_divisors_and_multiples():
    def function(a, b):
        return a.gcd(b), a.lcm(b), a.to(torch.uint8).gcd(b.to(torch.uint8)), a.int().lcm(b[0].short()), a[:0].gcd(b)

    # Neighbouring Fibonacci numbers take the most steps.
    a = torch.tensor([[0], [12], [-18], [7], [1134903170]])
    assert_matches_eager(function, a, torch.tensor([0, 1, -6, 48, 1836311903]))

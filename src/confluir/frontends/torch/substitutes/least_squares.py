"""`torch.linalg.lstsq`, which export cannot trace, in terms of ops that it can."""

from typing import Any

import torch

from confluir.errors import UnsupportedError

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def lstsq(input: Any, b: Any, rcond: float | None = None, *, driver: str | None = None, **options: Any) -> Any:
    driver = "gelsy" if driver is None else driver.lower()
    if options or driver not in _DRIVERS or input.ndim < 2 or input.dtype != b.dtype:
        return NotImplemented
    has_values, is_tall = driver in ("gelsd", "gelss"), input.shape[-2] > input.shape[-1]
    if has_values and is_tall:
        raise UnsupportedError(
            f"lstsq: with {driver} the shape of the residuals depends on the rank; use gelsy or gels"
        )
    is_vector = b.ndim == 1 or b.shape == input.shape[:-1]
    columns = b.unsqueeze(-1) if is_vector else b
    a = input.expand(*torch.broadcast_shapes(input.shape[:-2], columns.shape[:-2]), -1, -1)
    # gels takes the rank to be full. To LAPACK a negative `rcond` means the unit of rounding.
    share = 0.0 if driver == "gels" else torch.finfo(a.dtype).eps if rcond is not None and rcond < 0 else rcond
    solution = torch.linalg.pinv(a, rtol=share) @ columns
    nothing = torch.empty(0, dtype=a.dtype.to_real())
    residuals = (a @ solution - columns).abs().square().sum(-2) if driver == "gels" and is_tall else nothing
    rank = nothing.long() if driver == "gels" else torch.linalg.matrix_rank(a, rtol=share)
    values = torch.linalg.svdvals(a) if has_values else nothing
    return torch.return_types.linalg_lstsq((solution.squeeze(-1) if is_vector else solution, residuals, rank, values))

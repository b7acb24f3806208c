"""A Helion matmul: its Device IR, its MLIR, and its result on the CPU."""

import helion
import helion.language as hl
import torch

import confluir.helion


@helion.kernel(backend="confluir")
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    rows, depth = a.size()
    columns = b.size(1)
    product = torch.empty([rows, columns], dtype=a.dtype, device=a.device)
    for row_tile, column_tile in hl.tile([rows, columns]):
        total = hl.zeros([row_tile, column_tile], dtype=torch.float32)
        for depth_tile in hl.tile(depth):
            total = torch.addmm(total, a[row_tile, depth_tile], b[depth_tile, column_tile])
        product[row_tile, column_tile] = total
    return product


def main() -> None:
    inputs = torch.randn(300, 130), torch.randn(130, 270)
    bound = matmul.bind(inputs)
    print("=== Device IR ===", bound.host_function.device_ir, sep="\n")
    text = confluir.helion.generate_mlir(bound)
    print("=== MLIR ===", text, sep="\n")
    confluir.helion.validate_with_helion_opt(text).check_returncode()
    print("helion-opt accepts it.")
    result, expected = matmul(*inputs), torch.mm(*inputs)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    print(f"The result matches torch; the largest difference is {(result - expected).abs().max():.1e}.")


if __name__ == "__main__":
    main()

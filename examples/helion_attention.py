"""Flash attention in Helion: its Device IR, its MLIR, and its result on the CPU."""

import math

import helion
import helion.language as hl
import torch

import confluir.helion


@helion.kernel(backend="confluir")
def attention(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """All three are [heads, tokens, width]. The softmax is kept up to date one tile of keys at a time."""
    heads, tokens, _ = queries.size()
    width = hl.specialize(values.size(2))
    scale = 1 / math.sqrt(width)
    output = torch.empty([heads, tokens, width], dtype=queries.dtype, device=queries.device)
    for head, rows in hl.tile([heads, tokens]):
        query = queries[head, rows, :] * scale
        peak = hl.full([head, rows], float("-inf"), dtype=torch.float32)
        total = hl.zeros([head, rows], dtype=torch.float32)
        mixed = hl.zeros([head, rows, width], dtype=torch.float32)
        for columns in hl.tile(keys.size(1)):
            scores = torch.bmm(query, keys[head, columns, :].transpose(1, 2))
            new_peak = torch.maximum(peak, torch.amax(scores, 2))
            weights = torch.exp(scores - new_peak[:, :, None])
            decay = torch.exp(peak - new_peak)
            total = total * decay + torch.sum(weights, 2)
            mixed = torch.baddbmm(mixed * decay[:, :, None], weights, values[head, columns, :])
            peak = new_peak
        output[head, rows, :] = mixed / total[:, :, None]
    return output


def main() -> None:
    inputs = tuple(torch.randn(3, 4, 300, 64))
    bound = attention.bind(inputs)
    print("=== Device IR ===", bound.host_function.device_ir, sep="\n")
    text = confluir.helion.generate_mlir(bound)
    print("=== MLIR ===", text, sep="\n")
    confluir.helion.validate_with_helion_opt(text).check_returncode()
    print("helion-opt accepts it.")
    result, expected = attention(*inputs), torch.nn.functional.scaled_dot_product_attention(*inputs)
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    print(f"The result matches torch; the largest difference is {(result - expected).abs().max():.1e}.")


if __name__ == "__main__":
    main()

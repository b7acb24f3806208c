"""From the torch dialect to linalg, TOSA or StableHLO: our rules first, then upstream's pipelines."""

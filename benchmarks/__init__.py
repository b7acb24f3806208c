"""The measurements behind `make bench`."""

import os

os.environ["CONFLUIR_CACHE_SIZE"] = "0"  # compile times are those of a first compile

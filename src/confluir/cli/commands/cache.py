"""Show the compile cache, or clear it."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show", help="default: show")


def execute(options: argparse.Namespace) -> None:
    from confluir.api.cache import Cache

    cache = Cache.from_environment()
    if options.action == "clear":
        removed = cache.shrink_to(0)
        print(f"removed {len(removed)} entries, {sum(file.size for file in removed):,} bytes, from {cache.folder}")
        return
    files = cache.files()
    print(f"folder   {cache.folder}")
    print(f"entries  {len(files)}")
    print(f"size     {sum(file.size for file in files):,} bytes")
    print(f"limit    {cache.limit:,} bytes" if cache.limit else "limit    0: the cache is off")

"""The `ckptbuild` program, also as `python -m ckptbuild`."""

import gc


def main() -> None:
    gc.set_threshold(500_000)  # for good: going back to the usual would search all that a command has made
    from ckptbuild.cli import run

    gc.freeze()
    run()


if __name__ == "__main__":
    main()

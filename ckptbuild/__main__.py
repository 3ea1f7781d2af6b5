"""The `ckptbuild` program, also as `python -m ckptbuild`."""

import gc


def main() -> None:
    gc.disable()  # imports make many objects and no garbage
    from ckptbuild.cli import run

    gc.freeze()
    gc.enable()
    run()


if __name__ == "__main__":
    main()

"""`python -m sbg`, which is also how torchrun starts it."""

from sbg.cli import main

if __name__ == "__main__":
    main(prog_name="sbg")

"""`python -m lyapcert`."""

from lyapcert.cli import main

if __name__ == "__main__":
    main(prog_name="lyapcert")

import sys

from lehr.cli import main

if __name__ == "__main__":
    status = main()
    # An interrupt within `exec`, as in the import of a dataclass, marks itself as unhandled although it was
    # caught, and `python -m` would then die of SIGINT. The next `exec` takes the mark away.
    exec("")
    sys.exit(status)

"""Reading is timed from a warm page cache. This imports only the standard library, so that peers can use it too."""


def warm(folder):
    """Read every file below a folder. Call it just before the clock starts, since a system may evict idle pages."""
    buffer = bytearray(1 << 20)
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

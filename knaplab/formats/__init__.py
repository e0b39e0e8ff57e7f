"""Files in and out. The formats are described in docs/lab/file-formats.md."""

from knaplab.formats.files import MAX_FILE_BYTES
from knaplab.formats.reader import instance_names, loads, read
from knaplab.formats.writer import dumps, write

__all__ = ["MAX_FILE_BYTES", "dumps", "instance_names", "loads", "read", "write"]

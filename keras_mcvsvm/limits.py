"""The limits on input. Each is checked before the work that it bounds."""

MAX_BYTES = 16 * 2**30  # Read into memory from one file.
MAX_PIXELS = 80_000_000  # Per image decoded at full size.
MAX_JPEG_PIXELS = 250_000_000  # A JPEG above MAX_PIXELS is decoded at a reduced size.
MAX_IMAGE_SIZE = 2048
MAX_WIDTH = 16
MAX_SHIFT = 1024
MAX_DIRECTORY_DEPTH = 64
MAX_SAMPLES = 2_000_000  # Per tf.data.Dataset.
MAX_ARCHIVE_FILES = 2_000_000
MAX_ARCHIVE_RATIO = 100  # Of the extracted to the compressed size, above SMALL_ARCHIVE_BYTES.
SMALL_ARCHIVE_BYTES = 2**30

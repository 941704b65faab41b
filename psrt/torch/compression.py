"""BytePS's names for codecs. Wherever one of these is taken, so is any spec string."""

__all__ = ["Compression"]


class Compression:
    none = "none"
    fp16 = "fp16"

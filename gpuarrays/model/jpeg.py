"""The segments that precede a JPEG scan (ITU-T T.81, annex B)."""

from collections.abc import Iterator

START_OF_IMAGE = b"\xff\xd8"
END_OF_IMAGE = b"\xff\xd9"

DHT, DAC, RST0, SOS, DQT, DRI, APP0, APP14 = 0xC4, 0xCC, 0xD0, 0xDA, 0xDB, 0xDD, 0xE0, 0xEE
FRAMES = frozenset(range(0xC0, 0xD0)) - {DHT, DAC}
RESTART_MARKERS = 8
"""They follow one another from `RST0` on, and then start again."""
BLOCK_EDGE = 8
LONGEST_EDGE = 65_500
"""Of a frame that libjpeg reads."""


def segments(stream: bytes | memoryview) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker and the bounds of its payload, for as long as they are well formed."""
    at = len(START_OF_IMAGE)
    while at + 4 <= len(stream) and stream[at] == 0xFF:
        if stream[at + 1] == 0xFF:
            at += 1
            continue
        stop = at + 2 + (stream[at + 2] << 8 | stream[at + 3])
        if not at + 4 <= stop <= len(stream):
            return
        yield stream[at + 1], at + 4, stop
        at = stop

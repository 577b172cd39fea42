"""A decoder of bundles that follows docs/format.md and shares nothing with the library. It is plain, not fast.

Usage: reference_decoder.py BUNDLE DESTINATION
"""

import os
import sys
from pathlib import Path

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest as checksum

MIB = 1 << 20


def require(holds, what):
    if not holds:
        raise ValueError(f"damaged: {what}")


def mark(letter):
    return b"\x89WELTER" + letter


def cut_up(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


class Fields:
    def __init__(self, data):
        self.data, self.at = data, 0

    def take(self, count):
        self.at += count
        require(self.at <= len(self.data), "a field runs past the end")
        return self.data[self.at - count : self.at]

    def u(self, bits):
        return int.from_bytes(self.take(bits // 8), "little")

    def text(self):
        return self.take(self.u(32))

    def array(self, count):
        return np.frombuffer(self.take(count), np.uint8).astype(np.int64)

    def remainder(self):
        return self.take(len(self.data) - self.at)


def read_stream(fields, count):
    levels = []
    for _ in range(fields.u(8)):
        list_size, pairs = fields.u(32), fields.array(2 * fields.u(8))
        frequencies = np.append(256 - pairs[1::2].sum(), pairs[1::2])
        levels.append((count, np.append(0, pairs[::2]), frequencies))
        count = list_size
    refill_count = fields.u(32)
    states = fields.array(128) | fields.array(128) << 8 | fields.array(128) << 16
    refills = Fields(fields.take(refill_count))
    given = fields.array(count)

    for count, symbols, frequencies in reversed(levels):
        listed = Fields(given.astype(np.uint8).tobytes())
        owners = np.repeat(np.arange(len(frequencies)), frequencies)
        first_slots = np.cumsum(frequencies) - frequencies
        rows = []
        for _ in range(count // 128):
            entries = owners[states % 256]
            states = frequencies[entries] * (states // 256) + states % 256 - first_slots[entries]
            low = states < 65536
            states[low] = states[low] * 256 + refills.array(low.sum())
            rows.append(symbols[entries])
            rows[-1][entries == 0] = listed.array((entries == 0).sum())
        given = np.concatenate([*rows, listed.array(count % 128)])
        require(not listed.remainder(), "a list is not used up")
    require(not refills.remainder() and (states == 65536).all(), "a stream ends early")
    return given


def read_packed_plane(fields, count, bits):
    stored = fields.array(count // 8 * bits).astype(np.uint64).reshape(-1, bits, 64)
    columns = sum(stored[:, byte] << np.uint64(8 * byte) for byte in range(bits))
    rows = [columns >> np.uint64(bits * row) & np.uint64((1 << bits) - 1) for row in range(8)]
    return np.stack(rows, axis=1).ravel().astype(np.int64)


def decode_floats(stored, size):
    fields = Fields(stored)
    width, zero_bits, tail_bits, first_head, streams = fields.u(8), fields.u(8), fields.u(8), fields.u(32), fields.u(8)
    count = size // width // 512 * 512
    symbols = read_stream(fields, count)
    tails = 0
    for plane, shift in enumerate(range(0, tail_bits, 8)):
        bits = min(8, tail_bits - shift)
        tails |= (
            read_stream(fields, count) if streams >> plane & 1 else read_packed_plane(fields, count, bits)
        ) << shift
    rest = fields.take(size - count * width)

    heads = np.where(symbols == 1, 0, first_head + symbols - 2)
    signs, low = np.divmod(tails, 1 << (tail_bits - 1))
    values = signs << (8 * width - 1) | (heads << (tail_bits - 1) | low) << zero_bits
    escapes = np.frombuffer(fields.remainder(), f"<u{width}")
    require(len(escapes) == (symbols == 0).sum(), "escapes are missing or left over")
    values[symbols == 0] = escapes
    return values.astype(f"<u{width}").tobytes() + rest


def decode_zstd(frame, size):
    return zstandard.decompress(frame, max_output_size=size)


CODECS = [lambda stored, size: stored, decode_zstd, decode_floats]


def decode_blob(blob, size, header_checksum):
    """The `size` bytes of the tensor, or None for a duplicate."""
    fields = Fields(blob)
    require(fields.take(8) == mark(b"B") and fields.u(32) == 1, "not a blob of version 1")
    header_size = fields.u(32)
    chunks = Fields(blob[header_size - 8 :])
    require(checksum(blob[: header_size - 8]) == chunks.u(64) == header_checksum, "a blob's header")
    if fields.u(8) == 1:
        return None
    fields.text()  # The dtype and the shape give the size, which the index gives too.
    fields.take(8 * fields.u(8))
    pieces = []
    for start in range(0, size, MIB):
        stored, codec = chunks.take(fields.u(24)), fields.u(8)
        require(checksum(stored) == fields.u(64), "a stored chunk")
        pieces.append(CODECS[codec](stored, min(MIB, size - start)))
        require(checksum(pieces[-1]) == fields.u(64), "a decoded chunk")
    require(bytes(-chunks.at % 8) == chunks.remainder(), "a blob's padding")
    return b"".join(pieces)


def read_record(data, letter):
    """The payload of the record that ends `data`, its checksum, and where it starts."""
    trailer = Fields(data[-28:])
    frame_size, payload_size, version, expected = trailer.u(32), trailer.u(32), trailer.u(32), trailer.u(64)
    start = len(data) - 28 - frame_size
    require(trailer.take(8) == mark(letter) and checksum(data[start:-16]) == expected, "a record")
    require(version == 1, "not version 1")
    return Fields(decode_zstd(data[start:-28], payload_size)), expected, start


def decode_packed_file(data):
    """The original file, and the checksum that a manifest has for it."""
    index, file_checksum, record_start = read_record(data, b"I")
    stored = Fields(data[:record_start])
    stored_preamble, original_preamble = stored.take(index.u(32)), index.text()
    segments = []
    for _ in range(index.u(32)):
        kind, size = index.u(8), index.u(64)
        if kind == 0:
            segments.append(stored.take(size))
            require(all(checksum(block) == index.u(64) for block in cut_up(segments[-1], 1 << 16)), "plain bytes")
        else:
            tensor = decode_blob(stored.take(index.u(64)), size, index.u(64))
            segments.append(segments[index.u(32)] if kind == 2 else tensor)
    require(stored.u(64) == checksum(stored_preamble) and not stored.remainder(), "the stored preamble")
    return original_preamble + b"".join(segments), file_checksum


def decode_copy(data, insertions):
    file_checksum = checksum(b"".join(checksum(block).to_bytes(8, "little") for block in cut_up(data, MIB)))
    for offset, size in reversed(insertions):
        data = data[:offset] + data[offset + size :]
    return data, file_checksum


def unpack(bundle, destination):
    if bundle.is_file():
        destination.write_bytes(decode_packed_file(bundle.read_bytes())[0])
        return
    manifest, _, _ = read_record((bundle / "welter.manifest").read_bytes(), b"M")
    destination.mkdir()
    for _ in range(manifest.u(32)):
        path, storage, is_executable = os.fsdecode(manifest.text()), manifest.u(8), manifest.u(8)
        original_size, stored_size, expected = manifest.u(64), manifest.u(64), manifest.u(64)
        insertions = [(manifest.u(32), manifest.u(32)) for _ in range(manifest.u(8))]
        require(not {"", ".", ".."} & set(path.split("/")), "an unsafe path")
        if storage == 0:
            (destination / path).mkdir()
            continue
        stored = (bundle / path).read_bytes()
        original, found = decode_copy(stored, insertions) if storage in (1, 2) else decode_packed_file(stored)
        require((len(original), len(stored), found) == (original_size, stored_size, expected), path)
        (destination / path).touch(0o777 if is_executable else 0o666)
        (destination / path).write_bytes(original)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    unpack(Path(sys.argv[1]), Path(sys.argv[2]))

"""A plain, slow decoder of bundles that follows docs/reference/format.md and shares nothing with the library.

Usage: reference_decoder.py BUNDLE DESTINATION
"""

import json
import os
import sys
from hashlib import sha256
from pathlib import Path

import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest as checksum

MIB = 1 << 20
VERSIONS = (1, 2, 3)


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


def read_table(fields):
    pairs = fields.array(2 * fields.u(8))
    frequencies = np.append(256 - pairs[1::2].sum(), pairs[1::2])
    owners = np.repeat(np.arange(len(frequencies)), frequencies)
    return np.append(0, pairs[::2]), frequencies, owners, np.cumsum(frequencies) - frequencies


def read_stream(fields, count, later_starts=()):
    levels = []
    for _ in range(fields.u(8)):
        list_size = fields.u(32)
        levels.append((count, {0: read_table(fields)}))
        count = list_size
    for start in later_starts:
        levels[0][1][start // 128] = read_table(fields)
    refill_count = fields.u(32)
    states = fields.array(128) | fields.array(128) << 8 | fields.array(128) << 16
    refills = Fields(fields.take(refill_count))
    given = fields.array(count)

    for count, table_from_row in reversed(levels):
        listed = Fields(given.astype(np.uint8).tobytes())
        rows = []
        for row in range(count // 128):
            if row in table_from_row:
                symbols, frequencies, owners, first_slots = table_from_row[row]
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


def decode_ladders(stored, size):
    fields = Fields(stored)
    row_values, block_rows, block_columns, first_row, first_column = (fields.u(32) for _ in range(5))
    rows, columns = np.divmod(first_column + np.arange(size // 2), row_values)
    across = -(-row_values // block_columns)
    blocks = (first_row + rows) // block_rows * across + columns // block_columns
    ladders = np.frombuffer(fields.take(16 * (blocks[-1] // across + 1) * across), "<u2").reshape(-1, 8)
    numbers = np.frombuffer(decode_floats(fields.remainder(), size), "<u2").astype(np.int64)
    rungs = (numbers % 32768 >> 4) - 1
    magnitudes = np.where(numbers % 32768 == 0, 0, ladders[blocks, rungs % 8] - rungs // 8 * 128)
    return (numbers & 32768 | magnitudes).astype("<u2").tobytes()


def read_scales(fields, count):
    pairs = fields.array(-(-count // 2))
    return np.stack([pairs % 16, pairs // 16], axis=1).ravel()


def decode_differences(stored, base):
    fields = Fields(stored)
    width, zero_bits, m, floor = (fields.u(8) for _ in range(4))
    row_values, first_column, lists = fields.u(32), fields.u(32), fields.u(8)
    count, sign = len(base) // width // 128 * 128, 1 << 8 * width - 1
    bases = np.frombuffer(base, f"<u{width}", count).astype(np.int64)
    magnitudes = bases % sign >> zero_bits
    exponents = magnitudes >> m
    rows, columns = np.divmod(first_column + np.arange(count), row_values)
    scores = 8 * (12 - np.clip(exponents - floor, 0, 12))
    if lists & 1:
        scores += read_scales(fields, rows[-1] + 1)[rows]
    if lists & 2:
        scores += read_scales(fields, row_values)[columns]
    later_classes = [(fields.u(8), fields.u(32)) for _ in range(fields.u(8) - 1)]
    classes = np.searchsorted([lowest for lowest, _ in later_classes], scores, side="right")
    symbols = np.empty(count, np.int64)
    symbols[np.argsort(classes, kind="stable")] = read_stream(fields, count, [start for _, start in later_classes])
    rest = fields.take(len(base) - count * width)

    skipped = max(floor - 1, 0) << m
    wide_cells = (2**m + magnitudes % 2**m) >> np.clip(floor - exponents, 0, 63)
    cells = np.where(exponents >= floor, magnitudes - skipped, wide_cells)
    cells = (np.where(bases >= sign, -1 - cells, cells) + symbols - 128 + sign) % (2 * sign) - sign
    signs, cells = np.where(cells < 0, sign, 0), np.where(cells < 0, -1 - cells, cells)
    cases = [(floor == 0) | (cells >= 2**m), cells == 0]
    bits = np.select(cases, [0, m + 3], m + 1 - np.frexp(cells)[1])
    firsts = np.select(cases, [cells + skipped, max(floor - m - 8, 0) << m], (cells << bits) + skipped - (bits << m))

    bits[symbols == 0] = 8 * width
    places = fields.remainder()
    require(len(places) == -(-bits.sum() // 8), "places are missing or left over")
    padded, starts = Fields(places + bytes(5)).array(len(places) + 5), np.cumsum(bits) - bits
    windows = sum(padded[starts // 8 + byte] << 8 * byte for byte in range(5))
    found = windows >> starts % 8 & (1 << bits) - 1
    return np.where(symbols == 0, found, signs | (firsts + found) << zero_bits).astype(f"<u{width}").tobytes() + rest


def decode_chunk(codec, stored, size, base):
    if codec in (4, 5):
        base = base[:size].ljust(size, b"\0")
        return base if codec == 4 else decode_differences(stored, base)
    return stored if codec == 0 else {1: decode_zstd, 2: decode_floats, 3: decode_ladders}[codec](stored, size)


def decode_blob(blob, size, header_checksum, base=b""):
    """The `size` bytes of the tensor, or None if they are elsewhere."""
    fields = Fields(blob)
    require(fields.take(8) == mark(b"B") and fields.u(32) in VERSIONS, "not a blob of a known version")
    header_size = fields.u(32)
    chunks = Fields(blob[header_size - 8 :])
    require(checksum(blob[: header_size - 8]) == chunks.u(64) == header_checksum, "a blob's header")
    if fields.u(8) != 0:
        return None
    fields.text()  # The dtype and the shape give the size, which the index gives too.
    fields.take(8 * fields.u(8))
    pieces = []
    for start in range(0, size, MIB):
        stored, codec = chunks.take(fields.u(24)), fields.u(8)
        require(checksum(stored) == fields.u(64), "a stored chunk")
        pieces.append(decode_chunk(codec, stored, min(MIB, size - start), base[start : start + MIB]))
        require(checksum(pieces[-1]) == fields.u(64), "a decoded chunk")
    require(bytes(-chunks.at % 8) == chunks.remainder(), "a blob's padding")
    return b"".join(pieces)


def read_record(data, letter):
    """The payload of the record that ends `data`, its checksum, where it starts, and its version."""
    trailer = Fields(data[-28:])
    frame_size, payload_size, version, expected = trailer.u(32), trailer.u(32), trailer.u(32), trailer.u(64)
    start = len(data) - 28 - frame_size
    require(trailer.take(8) == mark(letter) and checksum(data[start:-16]) == expected, "a record")
    require(version in VERSIONS, "not a known version")
    return Fields(decode_zstd(data[start:-28], payload_size)), expected, start, version


def text(string):
    return len(string.encode()).to_bytes(4, "little") + string.encode()


def open_base(path, waiting):
    """Its outline, and its tensors' bytes by number. Files that are `waiting` for their own base are passed over."""
    paths = [path] if path.is_file() else sorted(path.rglob("*.safetensors"), key=os.fsencode)
    paths = [file for file in paths if file.resolve() not in waiting]
    files = [decode_packed_file(file, waiting)[0] if is_packed(file) else file.read_bytes() for file in paths]
    tensors, metadata = [], set()
    for fields in map(Fields, files):
        header, data = json.loads(fields.take(fields.u(64))), fields.remainder()
        metadata |= set((header.pop("__metadata__", None) or {}).items())
        tensors += [(name, entry, data[slice(*entry["data_offsets"])]) for name, entry in header.items()]
    tensors.sort(key=lambda tensor: tensor[0])
    outline = len(tensors).to_bytes(4, "little")
    for name, entry, _ in tensors:
        outline += text(name) + text(entry["dtype"]) + bytes([len(entry["shape"])])
        outline += np.array(entry["shape"], "<u8").tobytes()
    outline += len(metadata).to_bytes(4, "little") + b"".join(
        text(key) + text(value) for key, value in sorted(metadata)
    )
    return outline, [data for _, _, data in tensors]


def path_of_place(place, folder):
    if not place.startswith("hf://"):
        return folder / place
    repository, rest = place.removeprefix("hf://").split("@", 1)
    cache = Path(os.environ.get("HF_HUB_CACHE", Path.home() / ".cache/huggingface/hub"))
    return cache / f"models--{repository.replace('/', '--')}" / "snapshots" / rest


def read_base(fields, path, waiting):
    """Version 3: the hash in the base's name that comes next, and the base's tensors."""
    form = fields.u(8)
    if form == 0:
        return None, []
    expected_hash = fields.take(32) if form == 2 else None
    places = [path_of_place(os.fsdecode(fields.text()), path.parent) for _ in range(fields.u(8))]
    require(any(map(Path.exists, places)), "the base is missing")
    return expected_hash, open_base(next(filter(Path.exists, places)), {*waiting, path.resolve()})[1]


def read_version_2_base(fields, bundle):
    """The tensors of the base whose name comes next."""
    form = fields.u(8)
    if form == 0:
        return []
    expected_hash, outline_checksum = fields.take(32) if form == 2 else None, fields.u(64)
    probes = [(fields.u(32), fields.u(64)) for _ in range(fields.u(8))]
    places = [bundle.parent / os.fsdecode(fields.text()) for _ in range(fields.u(8))]
    require(any(map(Path.exists, places)), "the base is missing")
    outline, tensors = open_base(next(filter(Path.exists, places)), ())
    require(checksum(outline) == outline_checksum, "the base's outline")
    require(all(checksum(tensors[number][:MIB]) == expected for number, expected in probes), "a probe of the base")
    hashes = [sha256(chunk).digest() for tensor in tensors for chunk in cut_up(tensor, MIB)]
    require(expected_hash in (None, sha256(outline + b"".join(hashes)).digest()), "the base's hash")
    return tensors


def read_segment(index, version):
    kind, size = index.u(8), index.u(64)
    segment = {"kind": kind % 128, "size": size}
    if kind == 0:
        return segment | {"blocks": [index.u(64) for _ in range(0, size, 1 << 16)]}
    segment |= {"stored_size": index.u(64), "header": index.u(64)}
    if kind == 2:
        segment["repeats"] = index.u(32)
    if kind % 128 == 3:
        segment["place"] = os.fsdecode(index.text()), index.u(64), index.u(64), index.u(64)
    if kind > 128:
        segment["base"] = index.u(32) if version == 2 else None, [index.u(64) for _ in range(0, size, MIB)]
    return segment


def find_base_tensor(tensors, number, checksums):
    """As far as the segment uses it."""
    used = [expected for expected in checksums if expected != 0]
    candidates = (tensor[: len(used) * MIB] for tensor in (tensors if number is None else [tensors[number]]))
    found = next((tensor for tensor in candidates if list(map(checksum, cut_up(tensor, MIB))) == used), None)
    require(found is not None, "a tensor of the base")
    return found


def is_packed(path):
    return path.read_bytes().endswith(mark(b"I"))


def decode_packed_file(path, waiting=()):
    """The original file, and the checksum that a manifest has for it."""
    data = path.read_bytes()
    index, file_checksum, record_start, version = read_record(data, b"I")
    stored = Fields(data[:record_start])
    stored_preamble, original_preamble = stored.take(index.u(32)), index.text()
    segments = [read_segment(index, version) for _ in range(index.u(32))]
    own_path = index.text() if version >= 2 else b""
    bundle = path.absolute().parents[own_path.count(b"/")] if own_path else path.absolute()
    base_hash, base_tensors = read_base(index, path.absolute(), waiting) if version == 3 else (None, [])
    if version == 2:
        base_tensors = read_version_2_base(index, bundle)
    parts, hashes = [], []
    for segment in segments:
        if segment["kind"] == 0:
            parts.append(stored.take(segment["size"]))
            require(list(map(checksum, cut_up(parts[-1], 1 << 16))) == segment["blocks"], "plain bytes")
            continue
        base = find_base_tensor(base_tensors, *segment["base"]) if "base" in segment else b""
        if segment["kind"] == 1:
            hashes += [sha256(chunk).digest() for chunk in cut_up(base, MIB)]
        tensor = decode_blob(stored.take(segment["stored_size"]), segment["size"], segment["header"], base)
        if "place" in segment:
            other, offset, size, header = segment["place"]
            tensor = decode_blob((bundle / other).read_bytes()[offset : offset + size], segment["size"], header, base)
        parts.append(parts[segment["repeats"]] if "repeats" in segment else tensor)
    require(stored.u(64) == checksum(stored_preamble) and not stored.remainder(), "the stored preamble")
    require(base_hash in (None, sha256(b"".join(hashes)).digest()), "the base's hash")
    return original_preamble + b"".join(parts), file_checksum


def decode_copy(data, insertions):
    file_checksum = checksum(b"".join(checksum(block).to_bytes(8, "little") for block in cut_up(data, MIB)))
    for offset, size in reversed(insertions):
        data = data[:offset] + data[offset + size :]
    return data, file_checksum


def decode_folder(bundle):
    """The entries by path. A folder's original is None."""
    manifest, _, _, version = read_record((bundle / "welter.manifest").read_bytes(), b"M")
    entries = {}
    for _ in range(manifest.u(32)):
        path, storage, is_executable = os.fsdecode(manifest.text()), manifest.u(8), manifest.u(8)
        original_size, stored_size, expected = manifest.u(64), manifest.u(64), manifest.u(64)
        insertions = [(manifest.u(32), manifest.u(32)) for _ in range(manifest.u(8))]
        link = manifest.u(8) if version >= 2 else 0
        target = os.fsdecode(manifest.text()) if link else None
        require(not {"", ".", ".."} & set(path.split("/")), "an unsafe path")
        original = None
        if storage not in (0, 5):
            stored = (bundle / path).read_bytes()
            original, found = decode_copy(stored, insertions) if storage < 3 else decode_packed_file(bundle / path)
            require((len(original), len(stored), found) == (original_size, stored_size, expected), path)
        mode = 0o777 if is_executable else 0o666
        entries[path] = {"original": original, "mode": mode, "link": link, "to": target}
    if version == 2:
        read_version_2_base(manifest, bundle.absolute())
    for entry in entries.values():
        if entry["link"]:
            entry["original"] = entries[entry["to"]]["original"]
    return entries


def unpack(bundle, destination):
    if bundle.is_file():
        destination.write_bytes(decode_packed_file(bundle)[0])
        return
    entries = decode_folder(bundle)
    destination.mkdir()
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["link"]):
        path = destination / name
        if entry["link"] == 1:
            path.hardlink_to(destination / entry["to"])
        elif entry["link"] == 2:
            path.symlink_to(os.path.relpath(destination / entry["to"], path.parent))
        elif entry["original"] is None:
            path.mkdir()
        else:
            path.touch(entry["mode"])
            path.write_bytes(entry["original"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    unpack(Path(sys.argv[1]), Path(sys.argv[2]))

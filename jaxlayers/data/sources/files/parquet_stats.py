"""Estimates from a Parquet footer about a column chunk, which is one column in one row group.

The footer gives a chunk's stored size, its encodings, and its least and greatest value. It gives
neither the decoded size of strings nor the number of distinct values, so those are guessed here. A
wrong guess costs time or memory, or a warning, and never changes a value. But saved states depend
on the estimated sizes, so the rules for those must not change.
"""

import math

import pyarrow.parquet as pq

from jaxlayers.data.core.host_arrays import MIB

# The largest column chunk to read as a dictionary, which keeps all its distinct strings in memory.
_DICTIONARY_BYTES = 64 * MIB
_PAGE_HEADER_BYTES = 32
# Whole numbers may be class labels if there are at least this many rows for each possible value.
_ROWS_IN_CLASS = 16


def _dictionary_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)


def _mostly_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return _dictionary_bytes(chunk) > chunk.total_compressed_size // 2


def may_repeat(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether a chunk's strings may repeat so often that decoding makes them far larger.

    The encoding alone does not tell. Writers start with a dictionary even for distinct strings, and
    switch to plain text once it is full. Reading such strings as a dictionary is much slower.
    """
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return False
    stored, known = chunk.total_uncompressed_size, chunk.statistics
    count = max(chunk.num_values - ((known and known.null_count) or 0), 1)
    # The indices of n distinct strings would take about log2(n) bits each. Fewer bits mean repeats.
    bits = 8 * (chunk.total_compressed_size - _dictionary_bytes(chunk) - _PAGE_HEADER_BYTES)
    if bits < count * (math.log2(count) - 1):
        return True
    # The least and the greatest string are samples of the length. If all strings at that length
    # would take far more than is stored, they repeat.
    if known and known.has_min_max and isinstance(known.min_raw, bytes):
        if count * (len(known.min_raw) + len(known.max_raw)) > 4 * stored:
            return True
        if count * max(len(known.min_raw), len(known.max_raw)) * 2 >= stored:
            return False
    # Strings are taken to be distinct only if they are long and compress no better than prose.
    plain = not _mostly_dictionary(chunk)
    return (
        stored < 32 * count
        or stored >= 8 * chunk.total_compressed_size
        or (plain and chunk.compression == "UNCOMPRESSED")
    )


def fits_a_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether pyarrow can read these strings as a dictionary, in bounded memory."""
    small = chunk.total_uncompressed_size <= _DICTIONARY_BYTES or _mostly_dictionary(chunk)
    return small and not any("DELTA" in encoding for encoding in chunk.encodings)


def class_ends(chunk: pq.ColumnChunkMetaData, text: bool, rows: int) -> tuple[bytes | float, ...]:
    """Returns the least and greatest value of a chunk that may hold class labels, or else ()."""
    known = chunk.statistics
    if known is None or not known.has_min_max:
        return ()
    # A writer may cut a long string in the middle of a character, so strings are not decoded.
    low, high = (known.min_raw, known.max_raw) if text else (known.min, known.max)
    if isinstance(low, bytes):
        few = low == high or chunk.total_uncompressed_size < 2 * chunk.num_values
    else:
        low, high = float(low), float(high)
        few = low % 1 == high % 1 == 0 and (high - low) * _ROWS_IN_CLASS < rows
    return (low, high) if few else ()

"""Estimates from a Parquet footer about a column chunk, which is one column in one row group.

The footer gives a chunk's stored size, its encodings, and its least and greatest value. It gives
neither the decoded size of strings nor the number of distinct values, so those are guessed here. A
wrong guess costs time or memory, or a warning, and never changes a value. But the estimated sizes
decide a file's blocks, on which saved states depend, so the rules for sizes must not change.

For example, the dictionary indices of 1,024 distinct strings take about 10 bits each. If a chunk of
1,024 strings stores its indices in 256 bytes, or 2 bits each, `may_repeat` concludes that they
repeat.
"""

import math

import pyarrow.parquet as pq

from jaxlayers.data.core.host_arrays import MIB

# Reading a column chunk (one column of one row group) as a dictionary array keeps all its distinct
# strings in memory. So a chunk larger than this is read that way only if its stored dictionary,
# which must be loaded anyway, is most of its size.
_DICTIONARY_BYTES = 64 * MIB
_PAGE_HEADER_BYTES = 32
# The loader warns if a file is sorted by class label, because its batches may be poorly mixed. A
# column of whole numbers counts as possible labels if a row group has more than this many rows for
# each possible label, that is, if `rows > (greatest - least) * _ROWS_IN_CLASS`.
_ROWS_IN_CLASS = 16


def _dictionary_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return chunk.data_page_offset - (chunk.dictionary_page_offset or chunk.data_page_offset)


def _mostly_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    return _dictionary_bytes(chunk) > chunk.total_compressed_size // 2


def may_repeat(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether a chunk's strings may repeat so often that decoding makes them far larger.

    A dictionary encoding alone does not show that strings repeat. Parquet writers start with a
    dictionary even for distinct strings, and store the strings in full once the dictionary reaches
    its size limit. Reading distinct strings as a dictionary array is much slower than reading them
    as an ordinary string array.
    """
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return False
    stored, known = chunk.total_uncompressed_size, chunk.statistics
    count = max(chunk.num_values - ((known and known.null_count) or 0), 1)
    # If all n strings were distinct, their indices into the dictionary would take about log2(n)
    # bits each. So if the data pages hold fewer bits than that, some strings repeat.
    bits = 8 * (chunk.total_compressed_size - _dictionary_bytes(chunk) - _PAGE_HEADER_BYTES)
    if bits < count * (math.log2(count) - 1):
        return True
    # The footer's least and greatest string serve as samples of the strings' length. If `count`
    # strings of the samples' mean length would take over twice the stored size, the strings repeat.
    # If instead `count` copies of the longer sample would fill at least half of the stored size,
    # the samples are taken to be typical, and the strings count as distinct.
    if known and known.has_min_max and isinstance(known.min_raw, bytes):
        if count * (len(known.min_raw) + len(known.max_raw)) > 4 * stored:
            return True
        if count * max(len(known.min_raw), len(known.max_raw)) * 2 >= stored:
            return False
    # With no better evidence, the strings are assumed to repeat if they are short (under 32 stored
    # bytes each), as labels are, or if they compress eightfold or more, which prose does not. They
    # are also assumed to repeat if the chunk is uncompressed and its dictionary is at most half of
    # it (`plain`). Most strings may then be stored in full, where only compression reveals repeats.
    plain = not _mostly_dictionary(chunk)
    return (
        stored < 32 * count
        or stored >= 8 * chunk.total_compressed_size
        or (plain and chunk.compression == "UNCOMPRESSED")
    )


def fits_a_dictionary(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether pyarrow can read these strings as a dictionary array, in bounded memory.

    `chunk` describes one column of one row group. A dictionary array holds each distinct string
    once, and an index for each row. pyarrow cannot make one from Parquet's DELTA encodings.
    """
    small = chunk.total_uncompressed_size <= _DICTIONARY_BYTES or _mostly_dictionary(chunk)
    return small and not any("DELTA" in encoding for encoding in chunk.encodings)


def class_ends(chunk: pq.ColumnChunkMetaData, text: bool, rows: int) -> tuple[bytes | float, ...]:
    """Returns the least and greatest value of one column in one row group, from the footer.

    Returns () unless the column seems to have few distinct values, as class labels do. The loader
    uses the result to warn that a file sorted by label will be shuffled poorly.
    """
    known = chunk.statistics
    if known is None or not known.has_min_max:
        return ()
    # Strings are compared as raw bytes. A writer may truncate the footer's least or greatest string
    # in the middle of a UTF-8 character, and decoding it would then fail.
    low, high = (known.min_raw, known.max_raw) if text else (known.min, known.max)
    if isinstance(low, bytes):
        few = low == high or chunk.total_uncompressed_size < 2 * chunk.num_values
    else:
        low, high = float(low), float(high)
        few = low % 1 == high % 1 == 0 and (high - low) * _ROWS_IN_CLASS < rows
    return (low, high) if few else ()

"""The scan pipeline: reads, samples, checks, masks, corrupts and scores rows as one stream."""

import functools
import os
import random
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from llmguard.datasets import InvalidRow, parse_number, read_rows
from llmguard.errors import InputError
from llmguard.scan import scoring
from llmguard.scan.items import COLUMNS, ScanItem, check_item, parse_item, serialize_item
from llmguard.scan.scoring import ScanResult
from llmguard.scan.summary import RowCounts
from llmguard.scan.synthesis import synthesize_pairs
from llmguard.scoring import Scorer
from llmguard.settings import Settings

T = TypeVar("T")


def parse_sample_size(text: str) -> int | float:
    """Parse `--sample` as a row count (int) or a fraction of the rows (float)."""
    try:
        size = int(text) if text.isdecimal() else parse_number(text)
    except ValueError:
        size = 0
    if size <= 0 or (isinstance(size, float) and size > 1):
        raise InputError(f"--sample must be a row count such as 500, or a fraction such as 0.1 or 10%, got {text!r}")
    return size


def sample_items(items: Iterable[T], size: int | float, seed: int) -> Iterator[T]:
    """Yield a uniform random sample of `items` in their original order."""
    generator = random.Random(seed)
    if isinstance(size, float):
        yield from (item for item in items if generator.random() < size)
        return
    reservoir: list[tuple[int, T]] = []
    for index, item in enumerate(items):
        if index < size:
            reservoir.append((index, item))
        elif (slot := generator.randrange(index + 1)) < size:
            reservoir[slot] = index, item
    yield from (item for _, item in sorted(reservoir, key=lambda pair: pair[0]))


class ScanOptions(Struct, frozen=True):
    path: str
    sample: int | float | None = None
    seed: int = 0
    synthesize: bool = False
    out: str | None = None  # The output path for synthetic rows.
    use_judge: bool = True
    jobs: int | None = None


def scan_file(
    options: ScanOptions, settings: Settings, counts: RowCounts, on_bad_row: Callable[[InvalidRow], object]
) -> Generator[tuple[ScanItem, ScanResult], None, None]:
    """Yield results in file order, and update `counts` with the rows that are read."""
    items = _read_items(options.path, counts, on_bad_row)
    if options.sample:
        items = sample_items(items, options.sample, options.seed)
    items = (check_item(item, settings) for item in items)  # Before masking, which would hide the leaks.
    with ExitStack() as stack:
        scorer = None
        if options.use_judge and settings.judge and (settings.judge.claims != "none" or options.synthesize):
            scorer, items = _create_judge_scorer(settings, items, stack)
        judge = scorer.judge if scorer else None
        if options.synthesize:
            items = synthesize_pairs(items, options.seed, judge)
        if options.out:
            items = _write_items(items, options.path, options.out)
        if scorer and judge:
            score_item = functools.partial(scoring.score_item, scorer)
            yield from scoring.map_in_threads(score_item, items, judge.settings.concurrency)
        else:
            yield from scoring.score_on_cores(
                settings.grounding, items, options.jobs or scoring.get_default_job_count(settings.grounding)
            )


def estimate_row_count(options: ScanOptions) -> int | None:
    """Estimate the number of results, or return None for a pipe, which cannot be read twice.

    This reads the whole file, so an unusable one raises InputError before any time is spent on scoring.
    """
    if not os.path.isfile(options.path):
        return None
    row_count = sum(not isinstance(row, InvalidRow) for row in read_rows(options.path, COLUMNS))
    if isinstance(options.sample, float):
        row_count = round(row_count * options.sample)
    elif options.sample:
        row_count = min(row_count, options.sample)
    return row_count * 2 if options.synthesize else row_count


def _read_items(path: str, counts: RowCounts, on_bad_row: Callable[[InvalidRow], object]) -> Iterator[ScanItem]:
    for row_number, row in enumerate(read_rows(path, COLUMNS), start=1):
        try:
            item = row if isinstance(row, InvalidRow) else parse_item(row, row_number)
        except ValueError as error:
            item = InvalidRow(row.line, str(error))
        if isinstance(item, InvalidRow):
            counts.bad += 1
            on_bad_row(item)
        else:
            counts.read += 1
            yield item


def _create_judge_scorer(
    settings: Settings, items: Iterator[ScanItem], stack: ExitStack
) -> tuple[Scorer, Iterator[ScanItem]]:
    """Return a scorer and the masked items. The scorer uses the store, so that all runs share the daily budget."""
    from llmguard.masking import Masker
    from llmguard.store import Store

    store = stack.enter_context(closing(Store.open(settings.store)))
    masker = Masker(store.mask_key, settings.registered_secrets)
    masked = (replace(item, transcript=masker.mask_transcript(item.transcript)) for item in items)
    return stack.enter_context(closing(Scorer(settings, store))), masked


def _write_items(items: Iterator[ScanItem], input_path: str, path: str) -> Iterator[ScanItem]:
    if os.path.exists(path) and os.path.exists(input_path) and os.path.samefile(input_path, path):
        raise InputError(f"--out would overwrite {input_path}, which is the input file")
    try:
        with ExitStack() as stack:
            file = None
            for item in items:
                # Open the file at the first item, so that a run that fails to start does not truncate an existing file.
                file = file or stack.enter_context(open(path, "wb"))
                file.write(msgspec.json.encode(serialize_item(item)) + b"\n")
                yield item
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None

"""Tokenizes texts of any length in bounded memory. A tokenizer needs hundreds of bytes for each token."""

from collections.abc import Iterable, Iterator

from framework.data.rendering.markers import Encoding, Markers

CHUNK_CHARACTERS = 200_000
OVERLAP_CHARACTERS = 4_000


def encode_all(markers: Markers, texts: Iterable[str]) -> Iterator[Iterable[Encoding]]:
    """Yields each text's tokens in consecutive parts. Those of a long text are made only as they are asked for."""
    batch: list[str] = []
    characters = 0
    for text in texts:
        if characters + len(text) > CHUNK_CHARACTERS:
            yield from ([encoding] for encoding in markers.encode(batch))
            batch = []
            characters = 0
        if len(text) > CHUNK_CHARACTERS:
            yield _in_chunks(markers, text)
        else:
            batch.append(text)
            characters += len(text)
    yield from ([encoding] for encoding in markers.encode(batch))


def _in_chunks(markers: Markers, text: str) -> Iterator[Encoding]:
    """Tokenizes overlapping chunks, and passes from one to the next at a token on which both agree."""

    def chunk_at(start: int) -> Encoding:
        ((ids, offsets),) = markers.encode([text[start : start + CHUNK_CHARACTERS]])
        return Encoding(ids, lambda index: (start + offsets(index)[0], start + offsets(index)[1]))

    start = 0
    chunk = chunk_at(0)
    used = 0
    while start + CHUNK_CHARACTERS < len(text):
        end = start + CHUNK_CHARACTERS
        seam = chunk.token_at(end - OVERLAP_CHARACTERS)
        # Starting at a token keeps a long run of one character, or of digits, in step.
        start = chunk.offsets(seam)[0] if seam < len(chunk.ids) else end
        following = chunk_at(start)
        resume = 0
        for position in range(start + OVERLAP_CHARACTERS // 4, end):
            ours = chunk.token_at(position)
            theirs = following.token_at(position)
            if _token(chunk, ours) == _token(following, theirs):
                seam = ours
                resume = theirs
                break
        yield chunk.part(used, seam)
        chunk = following
        used = resume
    yield chunk.part(used)


def _token(encoding: Encoding, index: int) -> tuple[int, tuple[int, int]] | None:
    return (encoding.ids[index], encoding.offsets(index)) if index < len(encoding.ids) else None

"""The tokens around an image's frames."""

from collections.abc import Collection

from dsa_edge.description.vision import Tiles, Vision
from dsa_edge.runtime.tokenizer import Tokenizer

TILE_MARKS = 2  # the fewest tokens that come before a tile
_AROUND, _OVERVIEW = "<fake_token_around_image>", "<global-img>"


def layout(vision: Vision, tokenizer: Tokenizer, columns: int = 0, tiles: Collection[int] = ()) -> list[int]:
    """What replaces the template's token for an image. It has that token once for each frame."""
    if not isinstance(vision.framing, Tiles):
        return [vision.token]
    frame, rows = tokenizer.spell([vision.token]), dict[int, str]()
    for row, column in (divmod(tile, columns) for tile in sorted(tiles)):
        rows[row] = rows.get(row, "") + f"{_AROUND}<row_{row + 1}_col_{column + 1}>{frame}"
    before = "\n".join(rows.values()) + "\n\n" * bool(rows)
    return tokenizer.encode_special(f"{before}{_AROUND}{_OVERVIEW}{frame}{_AROUND}")

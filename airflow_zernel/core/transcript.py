"""The stored form of a transcript: what triggers have logged, and the task's log page does not have yet."""

from __future__ import annotations

from pydantic import Field

from airflow_zernel.core.model import Model


class Piece(Model):
    """Consecutive log entries. They are in `packed`, or in the XCom `key`. With neither, they were left out."""

    lines: int
    size: int = 0  # in bytes, before packing
    packed: str = ""
    key: str | None = None

    def left_out(self) -> Piece:
        return Piece(lines=self.lines)


class Transcript(Model):
    """It is stored together with the record's cursor, and has what was logged up to there."""

    pieces: list[Piece] = Field(default_factory=list)
    writer: str = ""  # tells a trigger whether another has written since
    whole_logs: list[str] = Field(default_factory=list)  # where the triggerers keep their own files

    def within(self, max_packed: int) -> Transcript:
        """Leave out the oldest of what is held in the record itself, until the rest has at most this length."""
        pieces = []
        for piece in reversed(self.pieces):
            max_packed -= len(piece.packed)
            pieces.append(piece.left_out() if piece.packed and max_packed < 0 else piece)
        return self.replace(pieces=pieces[::-1])

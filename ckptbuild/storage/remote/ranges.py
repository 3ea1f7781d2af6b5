"""Byte ranges that are waiting to be read, in the order of their use."""

from collections import deque

# A container's headers and padding: less than this, between or across announced ranges, is not worth a request.
SLACK = 512


class Ranges(deque[tuple[int, int]]):
    """Each is a start and a stop. The same bytes may come more than once."""

    def add(self, start: int, stop: int) -> None:
        if self and self[-1][0] <= start and abs(start - self[-1][1]) < SLACK:
            self[-1] = self[-1][0], max(stop, self[-1][1])
        else:
            self.append((start, stop))

    def find(self, offset: int) -> int | None:
        """The place of the first range that holds a byte."""
        return next((place for place, (start, stop) in enumerate(self) if start <= offset < stop), None)

    def take(self, most: int) -> tuple[int, int]:
        """Remove up to `most` bytes from the front."""
        start, stop = self.popleft()
        if stop - start > most:
            self.appendleft((start + most, stop))
        return start, min(stop, start + most)

    def cut(self, start: int, stop: int) -> None:
        """Remove one use of these bytes."""
        while start < stop and (place := self.find(start)) is not None:
            low, high = self[place]
            del self[place]
            for rest in ((stop, high), (low, start)):
                if rest[0] < rest[1]:
                    self.insert(place, rest)
            start = high

"""Recording rendered frames."""

from pathlib import Path
from typing import Any

import numpy as np

from marlenv._errors import ArgumentError, MissingPackageError

_LONGEST_SIDE = 600  # Pixels. Frames wait in memory, so larger ones are thinned.


class Video:
    """Frames on their way to a file. What would keep it from being written is refused at once."""

    def __init__(self, path: str) -> None:
        try:
            import imageio.v3
        except ImportError as error:
            raise MissingPackageError.of("--video", error, "imageio") from error
        self._write = imageio.v3.imwrite
        self._path = Path(path)
        self._frames: list[Any] = []
        if self._path.suffix.lower() != ".gif":
            raise ArgumentError(f"--video writes GIFs, so {path!r} must end in .gif.")
        if not self._path.parent.is_dir():
            raise ArgumentError(f"There is no folder {self._path.parent} for the video. Create it first.")

    def add(self, frame: Any) -> None:
        """Keep one rendered frame."""
        if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
            raise ArgumentError("--video needs an env whose render() gives an image with render_mode='rgb_array'.")
        stride = -(-max(frame.shape[:2]) // _LONGEST_SIDE)
        self._frames.append(frame[::stride, ::stride].astype(np.uint8))

    def save(self, frames_per_second: float) -> None:
        """Write the file."""
        self._write(self._path, self._frames, duration=max(20, 1000 / frames_per_second), loop=0)
        print(f"Wrote {len(self._frames)} frames to {self._path}.")

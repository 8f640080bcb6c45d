"""Records episodes to a video, frame by frame."""

import contextlib
import math
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from rl.common.machine import Device
from rl.common.processes import own_group
from rl.common.settings import Natural, Positive, checked
from rl.common.tree import Array
from rl.common.validation import require
from rl.envs.ensure import EnvLike
from rl.errors import UsageError
from rl.eval.evaluate import play, playing
from rl.eval.seating import Actors
from rl.files.atomic import atomic_file
from rl.files.text import PathLike

FORMATS = ".mp4", ".gif", ".mkv", ".mov", ".avi"
TINY_SIDE, ENLARGED_SIDE, THINNEST_SIDE, LONGEST_SIDE = 200, 400, 16, 4096  # in pixels
CANT_RENDER = (
    "the environment gives no frames: if it can render, make it with render_mode='rgb_array'; render() must return "
    "an array of shape (height, width, 3)"
)


def rl_record(
    env: EnvLike,
    actor: Actors,
    nepisodes: int,
    outfile: PathLike,
    device: Device = "cpu",
    fps: float = 30,
    *,
    seed: int | None = None,
    deterministic: bool = True,
) -> dict[str, Any] | None:
    """Record `nepisodes` episodes, one after the other, and return the statistics of `rl_evaluate`.

    The video is H.264, or a GIF by its suffix. Tiny frames are enlarged, with sharp pixels.
    0 episodes returns None and writes nothing.
    """
    if checked("nepisodes", nepisodes, Natural) == 0:
        return None
    require(Path(outfile).suffix.lower() in FORMATS, f"{outfile} is not a video's name: end it in {', '.join(FORMATS)}")
    with (
        playing(env, actor, device, seed, deterministic) as collector,
        atomic_file(outfile) as partial,
        contextlib.closing(VideoWriter(partial, checked("fps", fps, Positive))) as video,
    ):
        require(collector.env.render_mode, CANT_RENDER)

        def add_frame() -> None:
            try:
                video.write(collector.env.first_image())
            except NotImplementedError:
                raise UsageError(CANT_RENDER) from None

        result = play(collector, int(nepisodes), 1, on_frame=add_frame)
        video.finish()
    return result


def find_ffmpeg() -> str:
    if found := shutil.which("ffmpeg"):
        return found
    import imageio_ffmpeg

    return str(imageio_ffmpeg.get_ffmpeg_exe())


class VideoWriter:
    def __init__(self, path: Path, fps: float) -> None:
        self._path, self._fps = path, fps
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115  (a pipe could fill up and block ffmpeg)
        self._shape: tuple[int, ...] = ()
        self._zoom = 1

    def write(self, frame: Any) -> None:
        pixels = _as_rgb(frame)
        if self._process is None:
            height, width, _ = self._shape = pixels.shape
            self._zoom = _zoom_for(height, width)
            self._process = self._start(height * self._zoom, width * self._zoom)
        require(pixels.shape == self._shape, f"frames must keep one size, but {self._shape} became {pixels.shape}")
        if self._zoom > 1:
            pixels = pixels.repeat(self._zoom, axis=0).repeat(self._zoom, axis=1)
        assert self._process.stdin is not None
        try:
            self._process.stdin.write(pixels.data)
        except OSError:
            self.finish()
            raise OSError("ffmpeg stopped reading frames") from None

    def finish(self) -> None:
        assert self._process is not None and self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        if self._process.wait() != 0 or not self._path.stat().st_size:
            self._log.seek(0)
            reason = " ".join(self._log.read().decode(errors="replace").split())[-500:]
            raise OSError(f"ffmpeg wrote no video (exit status {self._process.returncode}): {reason}")

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            with contextlib.suppress(OSError), self._process:
                pass  # leaving the block closes the pipe and reaps the process
        self._log.close()

    def _start(self, height: int, width: int) -> subprocess.Popen[bytes]:
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{width}x{height}", "-r", f"{self._fps:g}", "-i", "-"]
        if self._path.suffix.lower() == ".gif":
            # A palette for each frame, since one for the whole clip would keep every frame in memory.
            codec = ["-vf", "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"]
            # Or a frame with the first one's palette is compared, index by index, with a frame that has another.
            codec += ["-gifflags", "0"]
        else:
            codec = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-c:v", "libx264", "-pix_fmt", "yuv420p"]
        command = [find_ffmpeg(), "-y", "-loglevel", "error", *source, *codec, f"file:{self._path}"]
        # Ctrl-C must reach the trainer alone. If that is killed, ffmpeg ends with its input.
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, **own_group())


def _zoom_for(height: int, width: int) -> int:
    """How many times to repeat each pixel. The number is even, as H.264 keeps one colour for each 2x2 block."""
    short, long = sorted((height, width))
    wanted = max(ENLARGED_SIDE / long if long < TINY_SIDE else 1, THINNEST_SIDE / short)
    return 1 if wanted <= 1 else max(2 * min(math.ceil(wanted / 2), LONGEST_SIDE // (2 * long)), 1)


def _as_rgb(frame: Any) -> Array:
    pixels = np.asarray(frame)
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    require(
        pixels.ndim == 3 and pixels.shape[2] in (1, 3, 4) and pixels.size and pixels.dtype.kind in "biuf", CANT_RENDER
    )
    if pixels.dtype != np.uint8:
        values = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        # Floats run to 1, which rounding may overshoot, or else to 255.
        scale = 255 if pixels.dtype.kind in "bf" and values[..., :3].max() < 2 else 1
        pixels = np.clip(np.round(values * scale), 0, 255).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3)))

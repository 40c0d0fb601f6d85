"""Speech for Whisper: from a WAV file, or synthesized by the `flite` program."""

import shutil
import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

RATE = 16_000


def read(path: Path) -> NDArray[np.float32]:
    advice = f"convert it with `ffmpeg -i {path} -ar {RATE} -ac 1 speech.wav`"
    try:
        with wave.open(str(path)) as file:
            channels, width, rate = file.getparams()[:3]
            frames = file.readframes(file.getnframes())
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    except (wave.Error, EOFError) as error:
        raise ValueError(f"{path} is no WAV file of integer samples; {advice}") from error
    if (width, rate) != (2, RATE):
        raise ValueError(f"{path} has {8 * width} bits at {rate} Hz; expected 16 bits at {RATE} Hz: {advice}")
    if not frames:
        raise ValueError(f"{path} has no samples")
    samples = np.frombuffer(frames, "<i2").reshape(-1, channels)
    return np.asarray(samples.mean(axis=1) / 2**15, np.float32)


def synthesize(text: str) -> NDArray[np.float32]:
    if shutil.which("flite") is None:
        raise SystemExit("there is no `flite` to speak the text: install it (`apt-get install flite`), or give --wav")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "speech.wav")
        subprocess.run(["flite", "-voice", "slt", "-t", text, "-o", path], check=True)
        return read(path)

"""With this directory on PYTHONPATH, `time.time` is offset by the seconds in the file at $CLOCK_SHIFT_FILE."""

import os
import time
from pathlib import Path

_real_time = time.time
time.time = lambda: _real_time() + float(Path(os.environ["CLOCK_SHIFT_FILE"]).read_text())

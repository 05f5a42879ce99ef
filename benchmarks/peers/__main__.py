"""python -m benchmarks.peers CALIBRATION_IMAGES [--frame 1080p] [--every N] [--only PATTERN] [--no-int8]"""

from __future__ import annotations

import argparse
import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, Sequence

from benchmarks.data import load_coco_dev
from benchmarks.peers.contest import benchmark_candidates
from benchmarks.peers.plot import plot_results
from benchmarks.peers.rivals import prepare_candidates
from edgepose._system.processor import get_processor_name
from edgepose.core.frames import parse_frame_size

_LIBRARIES = ("edgepose", "ultralytics", "rtmlib", "openvino", "onnxruntime", "torch")


def disable_peer_telemetry(home: Path) -> None:
    """Disable telemetry, downloads and installs. Intel's opt-out is a file in $HOME, so set that to `home`."""
    (home / "intel").mkdir(parents=True, exist_ok=True)
    (home / "intel" / "openvino_telemetry").write_text("0")
    os.environ.update(HOME=str(home), YOLO_CONFIG_DIR=str(home), YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    os.environ.update(NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")


def format_table(rows: Sequence[dict[str, Any]]) -> str:
    lines = ["| Weights | Library | Setting | AP | ms | p99 | Ratio | First pose, s | MB |", "|---" * 9 + "|"]
    for row in rows:
        baseline = next(other for other in rows if other["weights"] == row["weights"])
        lines.append(
            "| {weights} | {library} | {setting} | {ap:.1f} | {mean_ms:.1f} | {p99_ms:.1f} | {ratio:.2f} "
            "| {start_up_seconds:.2f} | {peak_memory_mb:.0f} |".format(
                **row, ratio=row["mean_ms"] / baseline["mean_ms"]
            )
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("calibration", type=Path, help="A directory of images, for INT8. Never coco-dev or val2017.")
    parser.add_argument("--frame", default="1080p")
    parser.add_argument("--every", type=int, default=1, help="Use every Nth image, for a faster run.")
    parser.add_argument("--only", default="", help="A pattern for the rows to run, as 'weights, library, setting'.")
    parser.add_argument("--no-int8", dest="int8", action="store_false", help="Skip the rows that need calibration.")
    parser.add_argument("--directory", type=Path, default=Path("build/peers"), help="For models and results.")
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    size = parse_frame_size(arguments.frame)
    disable_peer_telemetry(directory / "home")
    all_candidates = prepare_candidates(directory, size, arguments.calibration, arguments.int8)
    selected = [
        candidate
        for candidate in all_candidates
        if re.search(arguments.only, f"{candidate.weights}, {candidate.library}, {candidate.setting}")
    ]
    rows = benchmark_candidates(
        selected, load_coco_dev().with_images(load_coco_dev().images[:: arguments.every]), size, directory
    )
    method = {
        "processor": get_processor_name(),
        "frame": size,
        "versions": {name: version(name) for name in _LIBRARIES},
    }
    (directory / f"{arguments.frame}.json").write_text(json.dumps({**method, "rows": rows}, indent=1))
    plot_results(
        rows, f"From a {arguments.frame} frame to poses\n{get_processor_name()}", directory / f"{arguments.frame}.png"
    )
    print(method, format_table(rows), sep="\n")


if __name__ == "__main__":
    main()

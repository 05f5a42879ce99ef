"""`edgepose pull`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from edgepose.cli.options import json_option, write_report
from edgepose.cli.outputs import STDOUT, check_outputs
from edgepose.model_files.zoo import ZOO, get_pulled_model_directory


@click.command()
@click.argument("model", metavar="[NAME|URL]", required=False)
@click.option("--name", help="The local model name. The default is the file name without its suffix.")
@click.option("--sha256", metavar="HEX", help="Reject the download unless it has this hash.")
@json_option
def pull(model: str | None, name: str | None, sha256: str | None, json_path: Path | None) -> None:
    """Download a model, whose name then works as --model, --detector or --hands.

    With no argument, list the names. No other command downloads anything.
    """
    check_outputs([json_path], [])
    if model is None:
        lines = [
            f"{model_name:<19}{entry.purpose:<32}about {entry.megabytes:>2} MB"
            + "  pulled" * get_pulled_model_directory(model_name).is_dir()
            for model_name, entry in ZOO.items()
        ]
        lines.append("The makers' code is Apache-2.0. The weights' training data has its own terms; `pull` names it.")
        listing = {
            model_name: {
                **entry._asdict(),
                "licence": entry.licence,
                "sha256": entry.sha256,
                "mirror_urls": entry.mirror_urls,
            }
            for model_name, entry in ZOO.items()
        }
        return write_report(listing, lines, json_path)
    from edgepose.model_files.pull import pull_model as pull_model

    record = pull_model(model, name, sha256, partial(click.echo, err=json_path == STDOUT))
    checksum_status = "as expected" if record["sha256_checked"] else "recorded, as there was none to check it against"
    summary = [
        f"SHA-256 {record['sha256']}, {checksum_status}",
        f"{record['folder']} is ready; use --model {record['name']}",
    ]
    write_report(record, summary, json_path)
